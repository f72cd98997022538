"""Images that would make a score too good, or mean nothing."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from tiny import write_colours

import vitedge
from vitedge.data.checks import check_calibration, class_names
from vitedge.data.folders import unlabelled_images
from vitedge.data.roles import split_images
from vitedge.support.messages import InputError

NOT_UTF8 = os.fsdecode(b"caf\xe9")


@pytest.fixture
def data(tmp_path):
    write_colours(tmp_path / "data/train", 6, seed=0)
    write_colours(tmp_path / "data/val", 3, seed=1)
    return tmp_path / "data"


def write_levels(folder, pictures):
    folder.mkdir(parents=True, exist_ok=True)
    for number, levels in enumerate(pictures):
        Image.fromarray(levels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
    return folder


@pytest.mark.parametrize("ending", ["bmp", "tiff"])
def test_the_same_pixels_in_another_format_only_score(data, ending, caplog):
    Image.open(data / "val/red/0.png").save(data / f"train/red/copy.{ending}")
    split = split_images(data)
    assert len(split.fit) == 18 and f"copy.{ending} is the same image as" in caplog.text


@pytest.mark.parametrize(("ending", "side"), [("jpg", 40), ("webp", 40), ("png", 64)])
def test_a_copy_that_was_compressed_or_resized_is_left_out(data, ending, side, caplog):
    Image.open(data / "val/red/0.png").resize((side, side)).save(data / f"train/red/copy.{ending}")
    for calibration in (None, data / "train"):
        caplog.clear()
        assert len(split_images(data, calibration).fit) == 18
        [warning] = caplog.messages
        assert f"copy.{ending} looks like a copy of {data / 'val/red/0.png'}" in warning


def test_frames_of_a_fixed_camera_are_no_copies(tmp_path):
    random = np.random.default_rng(0)
    scene = np.kron(random.uniform(30, 220, (8, 8)), np.ones((8, 8)))
    for side in ("train", "val"):
        write_levels(tmp_path / side / "ok", scene + random.normal(0, 6, (20, 64, 64)))
    assert len(split_images(tmp_path).fit) == 20


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("train/red/up", ".."),
        ("train/red/top", "../.."),
        ("train/red/above", "../../.."),
        ("train/red/other", "../blue"),
        ("train/red/scored", "../../val/blue"),
        ("val/red/fitted", "../../train/red"),
    ],
)
def test_a_link_back_into_the_data_is_named_and_changes_nothing(data, link, target, caplog):
    clean = split_images(data)
    (data / link).symlink_to(target)
    linked = split_images(data)
    assert (linked.fit, linked.score) == (clean.fit, clean.score)
    assert f"{link} leads back into the data" in caplog.text


def test_blank_or_repeated_images_do_not_calibrate_unless_the_parts_look_so(data, tmp_path):
    random = np.random.default_rng(0)
    covered = write_levels(tmp_path / "covered", random.normal(8, 2, (12, 256, 256)))
    frozen = write_levels(tmp_path / "frozen", [random.uniform(0, 255, (32, 32))] * 12)
    varied = unlabelled_images(data)
    for folder, fault in ((covered, "12 of 12 are blank"), (frozen, "only 1 of")):
        with pytest.raises(vitedge.InputError, match=fault):
            check_calibration(unlabelled_images(folder), varied)
    check_calibration(varied, varied), check_calibration(*[unlabelled_images(covered)] * 2)


def test_an_export_on_blank_images_is_refused(vit_folder, tmp_path):
    blank = write_levels(tmp_path / "blank", [np.full((32, 32), level) for level in range(8)])
    with pytest.raises(vitedge.InputError, match="8 of 8 are blank"):
        vitedge.export_model(vit_folder, tmp_path / "a", precision="int8", calibration=blank)


def test_a_single_class_gets_the_remedy_for_its_cause(data, tmp_path):
    def remedy(folder):
        with pytest.raises(InputError) as raised:
            class_names(split_images(folder))
        return str(raised.value)

    assert "give the folder above it" in remedy(data / "train/red")
    for name in ("green", "blue"):
        shutil.rmtree(data / "train" / name)
    assert "to the training side" in remedy(data)
    assert "each of two or more" in remedy(data / "train")
    write_colours(tmp_path / "wrapped/batch", 4, seed=0)
    assert f"folders in {tmp_path / 'wrapped/batch'} are the classes" in remedy(
        tmp_path / "wrapped"
    )


@pytest.mark.slow
def test_names_that_are_not_utf8_work_or_are_refused_by_name(run, data, vit_folder, tmp_path):
    data = data.rename(tmp_path / NOT_UTF8)
    for side in ("train", "val"):
        shutil.copy(data / "val/red/0.png", data / side / "blue" / f"{NOT_UTF8}.png")
    out, given = tmp_path / "out", ("--data", data, "--threads", 1)
    assert run("compress", vit_folder, *given, "--out", out, "--baseline", "none").code == 0
    assert "caf\\udce9.png is the same image" in " ".join(vitedge.load_results(out).warnings)
    assert json.loads(run("evaluate", out, *given, "--json").out)["images"] == 10
    assert run("inspect", out, "--data", data / "val/blue", "--out", tmp_path / "seen").code == 0
    assert run("report", out, "--out", tmp_path / f"{NOT_UTF8}.md").code == 0
    (data / "val/green").rename(data / "val" / NOT_UTF8)
    for done in (run("evaluate", out, *given), run("export", out, "--out", data / "out")):
        assert done.code == 2 and "not UTF-8. Rename it" in done.err
