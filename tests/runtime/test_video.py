"""Clips. They are written without loss, so that each frame must answer as its image does."""

import json
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import vitedge
from vitedge.data.folders import clips_as_frames, image_file
from vitedge.data.roles import split_images
from vitedge.runtime.inputs.images import count_frames, frames

RATE = 10


def write_clip(path, pictures, codec="ffv1", layout="bgr0", prepare=lambda stream: None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, RATE)
        (stream.height, stream.width), stream.pix_fmt = pictures[0].shape[:2], layout
        prepare(stream)
        for picture in [*pictures, None]:
            frame = None if picture is None else av.VideoFrame.from_ndarray(picture, "rgb24")
            container.mux(stream.encode(frame))
    return path


def pictures_in(folder, numbers):
    return [np.asarray(Image.open(folder / f"{number}.png")) for number in numbers]


@pytest.fixture(scope="module")
def bundle(made_for):
    return made_for("onnxruntime")


@pytest.fixture(scope="module")
def scene(colours):
    """Red, with one stray blue frame."""
    red = pictures_in(colours / "val/red", range(8))
    return [*red[:4], *pictures_in(colours / "val/blue", [0]), *red[4:]]


@pytest.fixture(scope="module")
def clip(scene, tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "линия 1.MKV", scene)


@pytest.fixture(scope="module")
def clips(colours, tmp_path_factory):
    """Four clips of six frames for each class."""
    folder = tmp_path_factory.mktemp("clips")
    for source in (colours / "train").iterdir():
        for number in range(4):
            pictures = pictures_in(source, range(6 * number, 6 * number + 6))
            write_clip(folder / source.name / f"{number}.mkv", pictures)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("stride", "smooth"), [(1, 1), (1, 3), (2, 2), (4, 9), (50, 1)])
def test_frames_and_the_clip_are_means_of_probabilities(bundle, scene, clip, stride, smooth):
    predictor = vitedge.Predictor(bundle)
    chances = softmax([predictor.logits(picture) for picture in scene[::stride]], axis=1)
    *seen, whole = vitedge.predict(bundle, clip, stride=stride, smooth=smooth)
    assert [each.frame for each in seen] == list(range(0, len(scene), stride))
    assert [each.seconds for each in seen] == pytest.approx([each.frame / RATE for each in seen])
    means = [chances[max(0, at + 1 - smooth) : at + 1].mean(0) for at in range(len(chances))]
    for found, mean in zip([*seen, whole], [*means, chances.mean(0)], strict=True):
        assert (found.index, found.score) == (mean.argmax(), pytest.approx(mean.max(), abs=1e-5))
    assert (whole.frames, whole.label, whole.passed) == (len(seen), "red", None)
    assert whole.fps > 0


def test_smoothing_hides_a_stray_frame(bundle, clip):
    def labels(smooth):
        return {each.label for each in vitedge.Predictor(bundle).predict_clip(clip, smooth=smooth)}

    assert (labels(1), labels(4)) == ({"red", "blue"}, {"red"})


def test_a_clip_is_rejected_if_any_frame_is(bundle, clip, tmp_path):
    shutil.copytree(bundle, tmp_path / "gated")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["gate"] = {"ok_class": "red", "index": 0, "max_escape": 0.1, "threshold": 0}
    (tmp_path / "gated/manifest.json").write_text(json.dumps(manifest))
    passed = [each.passed for each in vitedge.predict(tmp_path / "gated", clip)]
    assert passed == [True] * 4 + [False] + [True] * 4 + [False]


def test_the_command_and_the_bundles_script_agree(run, bundle, clip, colours):
    given = [colours / "val/blue/0.png", clip, "--stride", "4", "--smooth", "2"]
    script = [sys.executable, bundle / "predict.py", *given]
    alone = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    ours, theirs = (
        [line.split("\t") for line in text.splitlines()]
        for text in (run("predict", bundle, *given).out, alone)
    )
    assert [cells[:3] for cells in ours] == [cells[:3] for cells in theirs]
    assert [cells[0] for cells in ours[1:]] == [f"{clip}#0", f"{clip}#4", f"{clip}#8", str(clip)]
    assert ours[-1][3].startswith("3 frames, ")
    lines = run("predict", bundle, *given, "--json").out.splitlines()
    image, frame, *_, whole = map(json.loads, lines)
    assert set(frame) - set(image) == {"frame", "seconds"}
    assert set(whole) - set(image) == {"frames", "fps"}


def test_evaluate_counts_each_clip_once(run, bundle, clips, clip, tmp_path):
    shutil.copytree(clips, tmp_path / "data")
    shutil.copy(clip, tmp_path / "data/green")
    said = list(vitedge.predict(bundle, tmp_path / "data", stride=2))
    right = [f"/{each.label}/" in each.path for each in said if hasattr(each, "frame")]
    found = json.loads(
        run("evaluate", bundle, "--data", tmp_path / "data", "--stride", 2, "--json").out
    )
    assert (found["images"], found["top1"]) == (13, pytest.approx(100 * 12 / 13))
    assert found["video"]["frames"] == len(right) == 12 * 3 + 5
    assert found["video"]["frame_top1"] == pytest.approx(100 * np.mean(right))
    assert "frames a second with decoding" in run("evaluate", bundle, "--data", clips).said


@pytest.mark.slow
def test_a_device_decodes_the_clips_itself(bundle, clips, board):
    here, there = (vitedge.evaluate(bundle, clips, device=each) for each in (None, "board"))
    assert (there.top1, there.video.frames) == (here.top1, 72)


@pytest.mark.slow
def test_clips_calibrate_and_the_bundle_remembers_them(vit_folder, colours, clips, tmp_path):
    given = {"calibration": clips, "baselines": ["none"], "analysis": False}
    results = vitedge.compress(vit_folder, colours / "val", tmp_path, **given)
    fitted_on = json.loads((tmp_path / "bundle/manifest.json").read_text())["fitted_on"]
    assert results.data.fitting_images == len(fitted_on) - 12 > 12
    assert results.variant("balanced").agreement > 90
    with pytest.raises(vitedge.InputError, match="made with all 12 of the test images"):
        vitedge.evaluate(tmp_path, clips)


def test_no_clip_is_on_both_sides_and_one_frame_of_each_scores(clips):
    split = split_images(clips)
    fitted, scored = ({image.clip for image in side} for side in (split.fit, split.score))
    assert fitted.isdisjoint(scored) and len(fitted | scored) == 12
    assert (len(split.score), len(split.fit)) == (len(scored), 6 * len(fitted))
    assert {image.path.name for image in split.score} == {"3.png"}


@pytest.mark.parametrize(
    ("suffix", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4")]
)
def test_common_codecs_give_every_frame_in_order(tmp_path, suffix, codec):
    greys = [np.full((32, 48, 3), 20 * level, np.uint8) for level in range(12)]
    path = write_clip(tmp_path / f"clip.{suffix}", greys, codec, "yuv420p")
    assert count_frames(path) == 12
    np.testing.assert_allclose([np.asarray(each.image()) for each in frames(path)], greys, atol=8)


def test_a_phones_rotation_and_wide_pixels_are_undone(tmp_path):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:, :24] = 255

    def shown(name, prepare):
        path = write_clip(tmp_path / name, [stored], "libx264", "yuv420p", prepare)
        return np.asarray(next(frames(path)).image())

    # A phone held upright stores -90: turned clockwise, the left half comes to the top.
    upright = shown("turned.mp4", lambda stream: stream.set_display_rotation(-90))
    assert upright.shape == (48, 32, 3) and upright[:20].min() > 240 > upright[28:].max()
    wide = shown("wide.mp4", lambda s: setattr(s.codec_context, "sample_aspect_ratio", Fraction(2)))
    assert wide.shape == (32, 96, 3)


def test_clips_beside_images_are_left_out_with_a_warning(run, bundle, clip, colours, tmp_path):
    shutil.copy(clip, tmp_path), shutil.copy(colours / "val/red/0.png", tmp_path)
    done = run("predict", bundle, tmp_path)
    assert len(done.out.splitlines()) == 1 and f"{clip.name} is left out" in done.err


@pytest.mark.parametrize("content", [b"", b"not a clip", None])
def test_a_damaged_clip_is_named(run, bundle, scene, tmp_path, content):
    path = write_clip(tmp_path / "red/cut.mp4", scene, "libx264", "yuv420p")
    path.write_bytes(path.read_bytes()[:900] if content is None else content)
    for done in (run("predict", bundle, path), run("evaluate", bundle, "--data", tmp_path)):
        assert done.code == 2 and "cut.mp4 cannot be read as a clip" in done.err


def test_a_playlist_opens_nothing_else(run, bundle, clip, tmp_path):
    shutil.copy(clip, tmp_path / "other.mkv")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mkv\n")
    assert "cannot be read as a clip" in run("predict", bundle, tmp_path / "list.mp4").err


def test_bad_options_and_a_missing_pyav_are_told_plainly(run, bundle, clip, monkeypatch):
    for flag in ("--stride", "--smooth"):
        done = run("predict", bundle, clip, flag, 0)
        assert done.code == 2 and f"{flag} is 0" in done.err
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install av" in run("predict", bundle, clip).err


def test_cached_frames_that_are_damaged_or_gone_are_taken_again(clip, tmp_path, monkeypatch):
    monkeypatch.setenv("VITEDGE_CACHE", str(tmp_path))
    first = clips_as_frames([image_file(clip)], each=3)
    for damage in (lambda path: path.write_bytes(b"cut"), Path.unlink):
        damage(first[1].path)
        assert clips_as_frames([image_file(clip)], each=3) == first and len(first) == 3
