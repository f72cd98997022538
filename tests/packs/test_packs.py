"""Each pack, run as its device would run it. The C++ is really built."""

import functools
import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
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
from PIL import Image
from ports import CPP_PREFIX, Nvinfer, build_cpp
from scipy.special import softmax
from tiny import VIT, save_timm, separable, timm_vit

import vitedge
from vitedge.export.artifact import open_artifact
from vitedge.packs.cpp import SOURCES
from vitedge.packs.deepstream import window_for
from vitedge.runtime.inputs.preprocessing import Preprocessing

QUICK = {"baselines": ["none"], "analysis": False}
FRAMINGS = {
    "crop": {"resize": "crop:0.8", "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.5, 0.3]},
    "pad": {"resize": "pad", "mean": [0.4, 0.5, 0.6]},
    "shares": {"resize": "squash", "roi": [0.25, 0, 0.5, 0.75]},
    "pixels": {"resize": "crop", "roi": [24, 8, 48, 32]},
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
def bundle_of(vit_folder, colours, tmp_path_factory):
    @functools.cache
    def made(case):
        out = tmp_path_factory.mktemp("run")
        if case == "line":
            options = {"ok_class": "red", "max_escape": 0.2, "reject_unknown": 0.05}
            vitedge.finetune(vit_folder, colours, out, mode="probe", **options)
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


def with_filter(bundle, name):
    predictor = vitedge.Predictor(bundle, engine="onnxruntime")
    model = predictor._stages.model
    framing = replace(model.preprocessing, interpolation=name)
    predictor._stages.model = replace(model, preprocessing=framing)
    return predictor


def words_and_numbers(line):
    cells = line.replace(" ", "\t").split("\t")
    is_number = [cell.lstrip("-")[:1].isdigit() for cell in cells]
    words = [cell for cell, number in zip(cells, is_number, strict=True) if not number]
    return words, [float(cell) for cell, number in zip(cells, is_number, strict=True) if number]


def test_the_cpp_answers_as_python_does_and_its_self_test_can_fail(
    classify, bundle_of, made_for, frames, tmp_path
):
    """One test, so that only one worker compiles."""
    kinds = [*FRAMINGS, "line", "binary", "multi-label", "embedding"]
    forms = ("onnxruntime", "int8"), ("arm64", "int8"), ("jetson-orin-nano", "int8")
    for at, bundle in enumerate([*map(bundle_of, kinds), *(made_for(*each) for each in forms)]):
        vitedge.pack(bundle, "cpp", pack := tmp_path / str(at))
        done, predictor = classify(pack, "--self-test", *frames), with_filter(bundle, "opencv")
        assert done.returncode == 0 and "self-test passed" in done.stdout, done.stderr
        for line, frame in zip(done.stdout.splitlines()[1:], frames, strict=True):
            words, numbers = words_and_numbers(predictor.predict_file(frame).as_line(False))
            assert words_and_numbers(line) == (words, pytest.approx(numbers, abs=0.04)), bundle
    for picture in (tmp_path / "0/self_test").glob("*.png"):
        cv2.imwrite(str(picture), np.asarray(Image.open(picture)))  # red and blue change places
    np.zeros(3, "<f4").tofile(tmp_path / "4/self_test/novelty.f32")
    stale = shutil.copytree(tmp_path / "4", tmp_path / "stale")
    shutil.copy(tmp_path / "2/model.onnx", stale)
    (tmp_path / "1/labels.txt").write_text("red\n")
    Image.new("RGB", (9, 9)).save(tmp_path / "small.png")
    for pack, argument, code, said in (
        ("0", "--self-test", 1, "self-test failed"),
        ("4", "--self-test", 1, "the novelties are"),
        ("stale", frames[0], 1, "not that of this pack"),
        ("1", frames[0], 1, "a line for each"),
        ("3", tmp_path / "small.png", 1, "too small to hold the region"),
        ("2", tmp_path / "2/README.md", 1, "cannot be read as an image"),
        ("none", frames[0], 1, "folder of the whole pack"),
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
    vitedge.export_model(file, tmp_path / "run")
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


@pytest.mark.parametrize("case", [*FRAMINGS, "binary", "line"])
def test_nvinfers_arithmetic_gives_the_bundles_answers(case, bundle_of, frames, tmp_path):
    made = vitedge.pack(bundle_of(case), "deepstream", tmp_path, frame_size=FRAME)
    nvinfer, predictor = Nvinfer(tmp_path), with_filter(bundle_of(case), "deepstream")
    for path in frames:
        said, frame = predictor.predict_file(path), cv2.imread(str(path))
        assert nvinfer.label(frame) == ("unknown" if said.known is False else said.label)
        expected = 1 if said.known is False else said.score
        assert nvinfer.probabilities(frame).max() == pytest.approx(expected, abs=0.02)
    assert any("does not pass or reject" in each for each in made.warnings) == (case == "line")
    assert case != "line" or said.known is False


@given(
    frame=st.tuples(st.integers(40, 400), st.integers(40, 400)),
    mode=st.sampled_from(["squash", "cover", "contain"]),
    side=st.integers(32, 41),
    roi=st.sampled_from([None, (0.1, 0.3, 0.55, 0.7), (3, 5, 37, 30)]),
)
def test_any_window_lies_in_the_scaled_frame_and_gives_the_models_size(frame, mode, side, roi):
    framing = Preprocessing((32, 32), (side, side), mode, "bilinear", (0,) * 3, (1,) * 3, roi=roi)
    window = window_for(framing, frame)
    (left, top, right, bottom), padding = window.box, window.padding
    assert min(left, top, *padding) >= 0 and right <= window.size[1] and bottom <= window.size[0]
    assert right - left + padding[0] + padding[2] == bottom - top + padding[1] + padding[3] == 32


@pytest.mark.parametrize(
    ("target", "version", "flag"),
    [("jetson-orin-nano", "10.3.0", "stronglyTyped"), ("jetson-xavier-nx", "8.5.2", "int8")],
)
@pytest.mark.parametrize(("kind", "shape"), [("deepstream", "1x3x35x35"), ("cpp", "1x32x32x3")])
def test_the_trtexec_line_suits_its_tensorrt(
    target, version, flag, kind, shape, made_for, jetson, tmp_path
):
    vitedge.pack(made_for(target, "int8"), kind, tmp_path)
    jetson.set(TRT_VERSION=version)
    subprocess.run([tmp_path / "build_engine.sh"], env=jetson.environment, check=True)
    [built] = jetson.events("built")
    assert flag in built["flags"] and built["flags"]["optShapes"] == f"pixels:{shape}"
    assert (tmp_path / "model.plan").exists() and "/" not in built["flags"]["onnx"]


def test_a_quantized_half_graph_gives_chances(made_for, frames, tmp_path):
    vitedge.pack(
        bundle := made_for("jetson-orin-nano", "int8"), "deepstream", tmp_path, frame_size=FRAME
    )
    frame, predictor = cv2.imread(str(frames[0])), with_filter(bundle, "deepstream")
    expected = softmax(predictor.logits(frame, order="bgr"))
    np.testing.assert_allclose(Nvinfer(tmp_path).probabilities(frame), expected, atol=0.05)
    line = (tmp_path / "build_engine.sh").read_text().splitlines()[-1]
    assert line in (tmp_path / "README.md").read_text() and shlex.split(line)[0] == "trtexec"


def test_a_run_packs_what_it_recommends_and_only_python_carries_a_cascade(
    vit_folder, colours, tmp_path, run
):
    cascade = {"threshold": 0.5, "passes": [{"resize": {"size": 16}}]}
    (recipe := tmp_path / "two.yaml").write_text(
        yaml.safe_dump({"passes": ["quantize"], "cascade": cascade})
    )
    vitedge.compress(vit_folder, colours, tmp_path / "run", recipe=recipe, **QUICK)
    results = json.loads((file := tmp_path / "run/results.json").read_text())
    file.write_text(json.dumps(results | {"recommended": "original"}))
    done = run("pack", tmp_path / "run", "--for", "python", "--out", tmp_path / "a")
    assert "recommends original" in done.err
    assert open_artifact(tmp_path / "a").manifest.precision == "fp32"
    assert not vitedge.pack(tmp_path / "run/bundle", "python", tmp_path / "b").warnings
    assert not list(tmp_path.glob("b/**/checkpoint")) and open_artifact(tmp_path / "b").quick
    subprocess.run([sys.executable, tmp_path / "b/predict.py", "--self-test"], check=True)
    done = run("pack", tmp_path / "b", "--for", "cpp", "--out", tmp_path / "c", "--json")
    assert "only its last stage" in json.loads(done.out)["warnings"][0]


def test_labels_stay_text(vit_folder, tmp_path):
    vitedge.export_model(vit_folder, tmp_path / "run", labels=["a;b", "c\nd", '"$(e)"'])
    made = vitedge.pack(tmp_path / "run", "deepstream", tmp_path / "pack")
    assert Nvinfer(tmp_path / "pack").labels == ["a,b", "c\\nd", '"$(e)"']
    assert all(
        any(said in x for x in made.warnings) for said in ("'a;b'", "will squash each frame")
    )


def test_what_a_pack_cannot_carry_is_refused_and_nothing_is_lost(
    run, bundle_of, made_for, tmp_path
):
    (tmp_path / "mine").mkdir(), (tmp_path / "mine/main.cpp").write_text("my own")
    for bundle, options, said in (
        (bundle_of("embedding"), "--for deepstream", "gives each frame one class"),
        (bundle_of("pad"), "--for deepstream", "--frame-size WIDTH HEIGHT"),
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


def test_a_pack_as_a_baseline_gets_a_new_test_for_unknown_images(
    bundle_of, vit_folder, colours, tmp_path
):
    vitedge.pack(bundle_of("line"), "python", pack := tmp_path / "pack")
    options = QUICK | {"baselines": [str(pack)], "recipe": "int8", "reject_unknown": 0.05}
    results = vitedge.compress(vit_folder, colours, tmp_path / "run", **options)
    baseline = results.variants[-1]
    assert baseline.top1 == vitedge.evaluate(pack, colours).top1
    predictor = vitedge.Predictor(tmp_path / "run" / baseline.bundle)
    assert predictor(np.zeros((40, 40, 3), np.uint8)).known is False
