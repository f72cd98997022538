"""Each pack, run as its device would run it. The C++ is really built."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from boards import STAND_INS
from hypothesis import given
from hypothesis import strategies as st
from letterboxes import LETTERBOXES
from PIL import Image
from ports import CPP_PREFIX, Nvinfer, build_cpp
from scipy.special import softmax
from tiny import VIT, save_timm, scene, separable, timm_vit

import vitedge
from vitedge.deploy.artifact import open_artifact
from vitedge.deploy.bundle import amend_manifest
from vitedge.deploy.packs.cpp import SOURCES
from vitedge.deploy.packs.deepstream import window_for
from vitedge.runtime.decoding import log_odds
from vitedge.runtime.inputs.preprocessing import FILTERS, Preprocessing, resize_weights, resized

QUICK = {"baselines": ["none"], "analysis": False}
FRAMINGS = {
    "crop": {"resize": "crop:0.8", "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.5, 0.3]},
    "pad": {"resize": "pad", "mean": [0.4, 0.5, 0.6]},
    "black bars": {"resize": "pad:0"},
    "shares": {"resize": "squash", "roi": [0.25, 0, 0.5, 0.75]},
    "pixels": {"resize": "crop", "roi": [24, 8, 48, 32]},
    "by nvinfer": {"resize": "crop:0.8", "filter": "deepstream"},
}
FRAME = 96, 64


@pytest.fixture(scope="module")
def frames(colours, tmp_path_factory):
    """Wide ones of each class, and a black one."""
    folder = tmp_path_factory.mktemp("frames")
    for path in (colours / "val").glob("*/[01].png"):
        Image.open(path).resize(FRAME).save(folder / f"{path.parent.name}{path.name}")
    Image.new("RGB", FRAME).save(folder / "z.png")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def bundle_of(vit_folder, colours, plates, frames, tmp_path_factory):
    @functools.cache
    def made(case):
        out = tmp_path_factory.mktemp("run")
        if case == "line":
            options = {"ok_class": "red", "max_escape": 0.2, "reject_unknown": 0.05}
            vitedge.finetune(vit_folder, colours, out, mode="probe", **options)
        elif case == "gate":
            vitedge.finetune(vit_folder, colours, out, mode="probe", ok_class="red", max_escape=0.2)
            # Half of the good parts are then stopped by the threshold alone.
            logits = map(vitedge.Predictor(out).logits, map(np.asarray, map(Image.open, frames)))
            manifest = json.loads((out / "bundle/manifest.json").read_text())
            odds = sorted(log_odds(each, manifest["gate"]["index"]) for each in logits)
            amend_manifest(
                out / "bundle",
                {"gate": manifest["gate"] | {"threshold": float(np.mean(odds[-2:]))}},
            )
        elif case == "anomaly":
            vitedge.finetune(vit_folder, plates, out)
        elif case in FILTERS:
            vitedge.export_model(
                vit_folder, out, output="embedding", resize="squash", size=16, filter=case
            )
        elif case in LETTERBOXES:
            vitedge.export_model(vit_folder, out, transform=LETTERBOXES[case])
        elif case == "ten bits":
            vitedge.export_model(vit_folder, out, bits=10)
        elif case == "binary":
            folder = save_timm(out / "model", timm_vit(num_classes=1), ["défaut"], VIT)
            vitedge.export_model(folder, out)
        else:
            vitedge.export_model(vit_folder, out, **FRAMINGS.get(case) or {"output": case})
        return out

    return made


@pytest.fixture(scope="module")
def classify(made_for, tmp_path_factory):
    """Every pack has the same sources, so one build serves them all."""
    if not (shutil.which("cmake") and CPP_PREFIX.exists()):
        pytest.skip("needs CMake, OpenCV's headers and `make cpp`")
    vitedge.pack(made_for("onnxruntime"), "cpp", pack := tmp_path_factory.mktemp("built pack"))
    program = build_cpp(pack)

    def run(pack, *arguments):
        command = [program, "--pack", pack, "--threads", "1", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def words_and_numbers(line):
    cells = line.replace(" ", "\t").split("\t")
    is_number = [cell.lstrip("-")[:1].isdigit() for cell in cells]
    words = [cell for cell, number in zip(cells, is_number, strict=True) if not number]
    return words, [float(cell) for cell, number in zip(cells, is_number, strict=True) if number]


@pytest.mark.slow
def test_the_cpp_answers_as_python_does_and_its_self_test_can_fail(
    classify, bundle_of, made_for, frames, plates, segmenter, tmp_path
):
    """One test, so that only one worker compiles."""
    kinds = [*FRAMINGS, "line", "binary", "multi-label", "embedding", "gate", *FILTERS]
    kinds += LETTERBOXES
    forms = ("onnxruntime", "int8"), ("arm64", "int8"), ("jetson-orin-nano", "int8")
    for at, bundle in enumerate([*map(bundle_of, kinds), *(made_for(*each) for each in forms)]):
        vitedge.pack(bundle, "cpp", pack := tmp_path / str(at))
        done, predictor = (
            classify(pack, "--self-test", *frames),
            vitedge.Predictor(bundle, engine="onnxruntime"),
        )
        assert done.returncode == 0 and "self-test passed" in done.stdout, done.stderr
        for line, frame in zip(done.stdout.splitlines()[1:], frames, strict=True):
            words, numbers = words_and_numbers(predictor.predict_file(frame).as_line(False))
            if bundle == bundle_of("gate") and frame.name == "z.png":
                words.append("unknown")
            assert words_and_numbers(line) == (words, pytest.approx(numbers, abs=0.04)), bundle
    parts = [*plates.glob("test/*/*[05].png"), frames[-1]]
    vitedge.pack(bundle_of("anomaly") / "bundle", "cpp", tmp_path / "anomaly")
    said, *lines = classify(tmp_path / "anomaly", "--self-test", *parts).stdout.splitlines()
    assert "self-test passed" in said
    for line, own in zip(lines, vitedge.predict(bundle_of("anomaly"), parts), strict=True):
        _, score, decision, *_ = line.split("\t")
        assert float(score) == pytest.approx(own.anomaly, 0.05)
        assert (decision == "pass") == own.passed
    (picture := scene(7, (120, 70))[0]).save(street := tmp_path / "street.png")
    for name in ("crop", "pad", "shares"):
        options = {key: x for key, x in FRAMINGS[name].items() if key in ("resize", "roi")}
        vitedge.export_model(segmenter, out := tmp_path / name, **options)
        vitedge.pack(out, "cpp", out / "pack")
        done = classify(out / "pack", "--self-test", "--maps", out / "maps", street)
        assert done.returncode == 0 and "\tground\t" in done.stdout, done.stderr
        same = np.equal(Image.open(out / "maps/street.png"), vitedge.Predictor(out)(picture).map)
        assert same.mean() > 0.995, name
    assert "in the way" in classify(out / "pack", "--maps", tmp_path, street).stderr
    grey = np.asarray(Image.open(frames[0]).convert("L"))
    Image.fromarray(grey.astype(np.uint16) << 2).save(deep := tmp_path / "deep.png")
    vitedge.pack(bundle_of("ten bits"), "cpp", tmp_path / "ten")
    words, numbers = words_and_numbers(
        vitedge.Predictor(bundle_of("ten bits")).predict_file(deep).as_line(False)
    )
    found = words_and_numbers(classify(tmp_path / "ten", deep).stdout.strip())
    assert found == (words, pytest.approx(numbers, abs=0.01))
    for picture in (tmp_path / "0/self_test").glob("*.png"):
        cv2.imwrite(str(picture), np.asarray(Image.open(picture)))  # red and blue change places
    of_line, with_region = (str(kinds.index(kind)) for kind in ("line", "pixels"))
    np.zeros(3, "<f4").tofile(tmp_path / of_line / "self_test/novelty.f32")
    stale = shutil.copytree(tmp_path / of_line, tmp_path / "stale")
    shutil.copy(tmp_path / "2/model.onnx", stale)
    (tmp_path / "1/labels.txt").write_text("red\n")
    Image.new("RGB", (9, 9)).save(tmp_path / "small.png")
    for pack, argument, code, said in (
        ("0", "--self-test", 1, "self-test failed"),
        (of_line, "--self-test", 1, "the novelties are"),
        ("stale", frames[0], 1, "not that of this pack"),
        ("1", frames[0], 1, "a line for each"),
        (with_region, tmp_path / "small.png", 1, "too small to hold the region"),
        ("2", tmp_path / "2/README.md", 1, "cannot be read as an image"),
        ("none", frames[0], 1, "folder of the whole pack"),
        ("2", deep, 1, "does not fill the bits"),
        ("2", "--what", 2, "usage"),
    ):
        done = classify(tmp_path / pack, argument)
        assert (done.returncode, done.stdout) == (code, "") and said in done.stderr


def test_the_cpp_for_tensorrt_compiles_against_cudas_headers_and_a_stand_in():
    cuda = next(Path(torch.__file__).parents[1].glob("triton/backends/nvidia/include"), None)
    if not (cuda and shutil.which("c++")):
        pytest.skip("needs a C++ compiler, and the CUDA headers that come with torch on Linux")
    flags = "-std=c++17", "-fsyntax-only", "-Wall", "-Werror", "-isystem", cuda, "-I", STAND_INS
    subprocess.run(["c++", *flags, SOURCES / "engine_tensorrt.cpp"], check=True)


@pytest.mark.filterwarnings("ignore")
def test_a_file_with_a_fixed_batch_is_built_with_no_shapes(frames, tmp_path):
    blank, file = (torch.zeros(1, 3, 32, 32),), tmp_path / "theirs.onnx"
    torch.onnx.export(separable(torch.nn.ReLU).eval(), blank, file, opset_version=17, dynamo=False)
    vitedge.export_model(file, tmp_path / "run", filter="deepstream")
    vitedge.pack(tmp_path / "run", "deepstream", tmp_path / "pack")
    assert "Shapes" not in (tmp_path / "pack/build_engine.sh").read_text()
    assert Nvinfer(tmp_path / "pack").probabilities(cv2.imread(str(frames[0]))).sum() > 0.999


def test_a_packed_graph_takes_bytes_and_describes_itself(bundle_of, frames, tmp_path):
    vitedge.pack(bundle_of("crop"), "cpp", tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    facts = {key: json.loads(x) for key, x in session.get_modelmeta().custom_metadata_map.items()}
    framing = facts["preprocessing"]
    assert facts["labels"] == ["red", "green", "blue"] and framing["resize"] == [40, 40]
    levels = np.asarray(Image.open(frames[0]).resize(framing["resize"]))
    [[found]] = session.run(None, {"pixels": levels[None, 4:36, 4:36].copy()})
    np.testing.assert_array_equal(found, vitedge.Predictor(bundle_of("crop")).logits(levels))
    assert not (tmp_path / "build_engine.sh").exists()


@pytest.mark.slow
@pytest.mark.parametrize("case", [*FRAMINGS, "binary", "line"])
def test_nvinfers_arithmetic_gives_the_bundles_answers(case, bundle_of, frames, tmp_path):
    vitedge.pack(bundle_of(case), "deepstream", tmp_path, frame_size=FRAME)
    nvinfer, predictor, labels = Nvinfer(tmp_path), vitedge.Predictor(bundle_of(case)), []
    for path in frames:
        said, frame = predictor.predict_file(path), cv2.imread(str(path))
        label, chance = said.label, said.score
        if said.known is False or (said.passed is not None and path.name == "z.png"):
            label, chance = "unknown", 1
        elif said.passed is False and label == "red":
            label, chance = "rejected", 1
        assert nvinfer.label(frame) == label
        assert nvinfer.probabilities(frame).max() == pytest.approx(chance, abs=0.02)
        labels.append(label)
    assert case != "gate" or labels[-3:] in (
        ["red", "rejected", "unknown"],
        ["rejected", "red", "unknown"],
    )


@pytest.mark.parametrize("target", ["jetson-nano", "jetson-orin-nano"])
def test_nvinfer_gives_a_segmenters_classes(segmenter, target, tmp_path):
    vitedge.export_model(segmenter, tmp_path / "run", target=target)
    vitedge.pack(tmp_path / "run", "deepstream", tmp_path / "pack")
    frame = np.asarray(scene(7)[0])
    found = Nvinfer(tmp_path / "pack", "segmentation").probabilities(frame[:, :, ::-1].copy())
    assert (found.argmax(0) == vitedge.Predictor(segmenter)(frame).map).mean() > 0.995
    np.testing.assert_allclose(found.sum(0), 1, atol=1e-3)
    vitedge.export_model(segmenter, tmp_path / "run", target=target, resize="pad")
    with pytest.raises(vitedge.InputError, match="lays a mask over the whole frame"):
        vitedge.pack(tmp_path / "run", "deepstream", tmp_path / "other", frame_size=FRAME)


@pytest.mark.parametrize("camera", [(320, 240), (640, 480), (1920, 1080)])
def test_a_model_that_squashes_answers_any_camera_with_no_frame_size(camera, vit_folder, tmp_path):
    vitedge.export_model(vit_folder, tmp_path / "run", resize="squash")
    vitedge.pack(tmp_path / "run", "deepstream", tmp_path / "pack")
    draws = np.random.default_rng(0)
    blots = cv2.resize(draws.uniform(40, 215, (6, 8, 3)), camera)
    frame = (blots + draws.uniform(-40, 40, blots.shape)).astype(np.uint8)
    expected = softmax(vitedge.Predictor(tmp_path / "run").logits(frame, order="bgr"))
    np.testing.assert_allclose(Nvinfer(tmp_path / "pack").probabilities(frame), expected, atol=0.01)


def test_a_threshold_is_never_packed_for_a_frame_size_that_was_guessed(bundle_of, tmp_path):
    bundle = shutil.copytree(bundle_of("gate") / "bundle", tmp_path / "bundle")
    amend_manifest(bundle, {"image_size": None})
    with pytest.raises(vitedge.InputError, match="its threshold would not hold"):
        vitedge.pack(bundle, "deepstream", tmp_path / "pack")


@given(
    have=st.tuples(*[st.integers(2, 90)] * 2),
    want=st.tuples(*[st.integers(1, 40)] * 2),
    name=st.sampled_from(FILTERS),
)
def test_a_resize_by_matrices_is_that_of_the_bundle(have, want, name):
    levels = np.random.default_rng(0).integers(64, 192, have[::-1], np.uint8)
    across, down = resize_weights(have, want, name)
    expected = np.asarray(resized(Image.fromarray(levels), want, name, (0, 0, *want)))
    assert down.T @ levels @ across == pytest.approx(expected, abs=1.5)


@given(
    frame=st.tuples(st.integers(40, 400), st.integers(40, 400)),
    mode=st.sampled_from(["squash", "cover", "contain"]),
    side=st.integers(32, 41),
    roi=st.sampled_from([None, (0.1, 0.3, 0.55, 0.7), (3, 5, 37, 30)]),
)
def test_any_window_lies_in_the_scaled_frame_and_gives_the_models_size(frame, mode, side, roi):
    framing = Preprocessing((32, 32), (side, side), mode, "deepstream", (0,) * 3, (1,) * 3, roi=roi)
    window = window_for(framing, frame)
    (left, top, right, bottom), padding = window.box, window.padding
    assert min(left, top, *padding) >= 0 and right <= window.size[1] and bottom <= window.size[0]
    assert right - left + padding[0] + padding[2] == bottom - top + padding[1] + padding[3] == 32


@pytest.mark.parametrize(
    ("target", "version", "flag"),
    [("jetson-orin-nano", "10.3.0", "stronglyTyped"), ("jetson-xavier-nx", "8.5.2", "int8")],
)
@pytest.mark.parametrize(("kind", "shape"), [("deepstream", "1x3x32x32"), ("cpp", "1x32x32x3")])
def test_the_trtexec_line_suits_its_tensorrt(
    target, version, flag, kind, shape, made_for, jetson, tmp_path
):
    frame_size = (32, 32) if kind == "deepstream" else None
    vitedge.pack(made_for(target, "int8"), kind, tmp_path, frame_size=frame_size)
    jetson.set(TRT_VERSION=version)
    subprocess.run([tmp_path / "build_engine.sh"], env=jetson.environment, check=True)
    [built] = jetson.events("built")
    assert flag in built["flags"] and built["flags"]["optShapes"] == f"pixels:{shape}"
    assert (tmp_path / "model.plan").exists() and "/" not in built["flags"]["onnx"]


def test_a_quantized_half_graph_gives_chances(made_for, frames, tmp_path):
    vitedge.pack(
        bundle := made_for("jetson-orin-nano", "int8"), "deepstream", tmp_path, frame_size=FRAME
    )
    frame, predictor = cv2.imread(str(frames[0])), vitedge.Predictor(bundle, engine="onnxruntime")
    expected = softmax(predictor.logits(frame, order="bgr"))
    np.testing.assert_allclose(Nvinfer(tmp_path).probabilities(frame), expected, atol=0.05)
    assert "TensorRT 10.0 or later" in (tmp_path / "README.md").read_text()
    config = (tmp_path / "nvinfer.txt").read_text()
    assert "secondary-reinfer-interval=0" in config and "crops" not in config.split("batch-size")[0]


@pytest.mark.parametrize(
    ("target", "version", "flags"),
    [
        ("jetson-nano", "8.2.1", {"workspace", "buildOnly"}),
        ("jetson-xavier-nx", "8.6.2", {"memPoolSize", "skipInference", "fp16", "layerPrecisions"}),
        ("jetson-xavier-nx", "10.3.0", {"memPoolSize", "skipInference", "fp16", "layerPrecisions"}),
        ("jetson-xavier-nx", "11.4.1", "TensorRT 8.5 to 10"),
        ("jetson-orin-nano", "8.6.2", "TensorRT 10.0 or later"),
    ],
)
def test_the_build_script_suits_each_version_or_says_which_it_needs(
    target, version, flags, made_for, jetson, tmp_path
):
    vitedge.pack(made_for(target, "fp16"), "deepstream", tmp_path, frame_size=(32, 32))
    jetson.set(TRT_VERSION=version)
    script = [tmp_path / "build_engine.sh"]
    done = subprocess.run(script, env=jetson.environment, capture_output=True, text=True)
    if isinstance(flags, str):
        assert done.returncode == 2 and flags in done.stderr
    else:
        varying = {
            "workspace",
            "memPoolSize",
            "buildOnly",
            "skipInference",
            "fp16",
            "layerPrecisions",
        }
        assert varying.intersection(jetson.events("built")[0]["flags"]) == flags


@pytest.mark.slow
def test_a_run_packs_its_bundle_and_only_python_carries_a_cascade(
    vit_folder, colours, tmp_path, run
):
    cascade = {"threshold": 0.5, "passes": [{"resize": {"size": 16}}]}
    (recipe := tmp_path / "two.yaml").write_text(
        yaml.safe_dump({"passes": ["quantize"], "cascade": cascade})
    )
    vitedge.compress(vit_folder, colours, tmp_path / "run", recipe=recipe, **QUICK)
    results = json.loads((file := tmp_path / "run/results.json").read_text())
    file.write_text(json.dumps(results | {"recommended": "original", "decision": "keep-original"}))
    done = run("pack", tmp_path / "run", "--for", "python", "--out", tmp_path / "a")
    assert f"recommends {tmp_path / 'run/variants/original'}" in done.err
    assert open_artifact(tmp_path / "a").manifest.precision == "int8"
    assert not vitedge.pack(tmp_path / "run/bundle", "python", tmp_path / "b").warnings
    assert not list(tmp_path.glob("b/**/checkpoint")) and open_artifact(tmp_path / "b").inner
    subprocess.run([sys.executable, tmp_path / "b/predict.py", "--self-test"], check=True)
    done = run("pack", tmp_path / "b", "--for", "cpp", "--out", tmp_path / "c", "--json")
    assert done.code == 2 and "only --for python carries both" in done.err


def test_labels_stay_text(vit_folder, tmp_path):
    vitedge.export_model(vit_folder, tmp_path / "run", labels=["a;b", "c\nd", '"$(e)"'])
    made = vitedge.pack(tmp_path / "run", "deepstream", tmp_path / "pack", frame_size=FRAME)
    assert Nvinfer(tmp_path / "pack").labels == ["a,b", "c\\nd", '"$(e)"']
    assert "'a;b'" in made.warnings[0]
    vitedge.export_model(vit_folder, tmp_path / "run", labels=["a;b", "a,b", "c"])
    with pytest.raises(vitedge.InputError, match="cannot tell two classes apart"):
        vitedge.pack(tmp_path / "run", "deepstream", tmp_path / "other", frame_size=FRAME)


def test_what_a_pack_cannot_carry_is_refused_and_nothing_is_lost(
    run, bundle_of, made_for, tmp_path
):
    (tmp_path / "mine").mkdir(), (tmp_path / "mine/main.cpp").write_text("my own")
    for bundle, options, said in (
        (bundle_of("embedding"), "--for deepstream", "gives each frame one class"),
        (bundle_of("pad"), "--for deepstream", "--frame-size WIDTH HEIGHT"),
        (bundle_of("crop"), "--for deepstream", "crops each image"),
        (bundle_of("pixels"), "--for deepstream --frame-size 40 40", "region of interest reaches"),
        (bundle_of("pad"), "--for deepstream --frame-size 0 40", "out of range"),
        (bundle_of("pad"), "--for cpp --frame-size 40 40", "Drop --frame-size"),
        (made_for("onnxruntime", "int8"), "--for deepstream", "TensorRT cannot run"),
        (made_for("jetson-nano"), "--for cpp", "needs 8.5"),
        (bundle_of("pad"), "--for c++", "python, cpp, deepstream"),
        (tmp_path, "--for python", "is not a bundle"),
    ):
        done = run("pack", bundle, *options.split(), "--out", tmp_path / "new")
        assert done.code == 2 and said in done.err
    assert run("pack", bundle_of("pad"), "--for", "cpp", "--out", tmp_path / "mine").code == 2
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "main.cpp"]


@pytest.mark.slow
def test_a_pack_as_a_baseline_gets_a_new_test_for_unknown_images(
    bundle_of, vit_folder, colours, tmp_path
):
    vitedge.pack(bundle_of("line"), "python", pack := tmp_path / "pack")
    options = QUICK | {"baselines": [str(pack)], "recipe": "int8", "reject_unknown": 0.05}
    results = vitedge.compress(vit_folder, colours, tmp_path / "run", **options)
    baseline = results.variants[-1]
    assert baseline.top1 == pytest.approx(vitedge.evaluate(pack, colours).top1)
    predictor = vitedge.Predictor(tmp_path / "run" / baseline.bundle)
    assert predictor(np.zeros((40, 40, 3), np.uint8)).known is False
