"""A bundle by itself: its script, its engine and its `Predictor`."""

import json
import shutil
import subprocess
from dataclasses import asdict

import numpy as np
import pytest
from boards import PYTHON38
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tiny import TARGET, bundle_of, compressed

import vitedge
from vitedge.deploy.artifact import open_artifact
from vitedge.deploy.bundle import amend_manifest
from vitedge.models.loading import load_model
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import Recipe, load_recipe
from vitedge.runtime.deployable import OLDEST_ONNXRUNTIME
from vitedge.runtime.inputs.images import camera_frame
from vitedge.runtime.manifest import file_sha256
from vitedge.training.problem import Problem

CAMERA_LOOP = """
import sys, threading, numpy
from PIL import Image
from predict import Predictor
predictor, frame = Predictor(), numpy.asarray(Image.open(sys.argv[1]))[:, :, ::-1]
thread = threading.Thread(target=lambda: print(predictor(frame, order="bgr").label))
thread.start()
"""


@pytest.fixture
def copied(made_for, tmp_path):
    def bundle(*form):
        ignored = shutil.ignore_patterns("checkpoint")
        return shutil.copytree(made_for(*form), tmp_path / "my bundle", ignore=ignored)

    return bundle


@pytest.fixture(scope="module")
def predictor(made_for):
    return vitedge.Predictor(made_for("onnxruntime", "fp32"))


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON38.exists(), reason="needs `make python38`")
@pytest.mark.parametrize(
    "form", [("onnxruntime", "int8"), ("jetson-xavier-nx", "int8"), ("jetson-orin-nano", "int8")]
)
def test_it_runs_on_a_real_python_3_8_without_torch(form, copied, colours, no_gpu):
    facts = "import sys, pkgutil; print(sys.version_info[:2], pkgutil.find_loader('torch'))"
    assert subprocess.check_output([PYTHON38, "-c", facts], text=True) == "(3, 8) None\n"
    bundle = copied(*form)
    command = [PYTHON38, bundle / "predict.py", "--self-test", "--json", colours / "val"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    outcome, *lines = map(json.loads, done.stdout.splitlines())
    assert outcome["passed"] and outcome["images"] == 3
    expected = [each.label for each in vitedge.predict(bundle, colours / "val")]
    assert [line["label"] for line in lines] == expected
    assert ("on the CPU instead" in done.stderr) == (form[0] != "onnxruntime")
    assert ("towards zero" in done.stderr) == (form[0] == "jetson-orin-nano")


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON38.exists(), reason="needs `make python38`")
@pytest.mark.parametrize("name", sorted(set(vitedge.list_recipes()) - {"fp8"}))
def test_every_recipe_runs_on_the_oldest_onnx_runtime(name, vit_folder, images, tmp_path):
    version = "import onnxruntime; print(onnxruntime.__version__)"
    found = subprocess.check_output([PYTHON38, "-c", version], text=True)
    assert found.startswith(OLDEST_ONNXRUNTIME)
    bundle = bundle_of(
        load_model(vit_folder), load_recipe(name), images, TARGET, tmp_path / "bundle"
    )
    subprocess.run([PYTHON38, bundle / "predict.py", "--self-test"], check=True)


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON38.exists(), reason="needs `make python38`")
@pytest.mark.parametrize(("name", "side"), [("bicubic", 80), ("bicubic", 224), ("lanczos", 32)])
def test_a_squashed_tall_picture_passes_on_the_oldest_pillow(vit_folder, tmp_path, name, side):
    vitedge.export_model(vit_folder, tmp_path, size=side, resize="squash", filter=name)
    subprocess.run([PYTHON38, tmp_path / "bundle/predict.py", "--self-test"], check=True)


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON38.exists(), reason="needs `make python38`")
def test_a_tiled_detector_draws_its_maps_on_python_3_8(vit_folder, plates, tmp_path):
    vitedge.finetune(vit_folder, plates, tmp_path / "out", tile=40)
    parts, script = plates / "test/dark", tmp_path / "out/bundle/predict.py"
    command = [PYTHON38, script, "--self-test", "--json", "--maps", tmp_path / "maps", parts]
    _, *lines = map(json.loads, subprocess.check_output(command).splitlines())
    for line, own in zip(lines, vitedge.predict(tmp_path / "out", parts), strict=True):
        assert line["anomaly"] == pytest.approx(own.anomaly, 0.05)
        assert np.abs(np.array(Image.open(line["map"]), int) - own.map).mean() < 2


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON38.exists(), reason="needs `make python38`")
@pytest.mark.parametrize("tile", [None, 40])
def test_a_segmenter_draws_its_maps_on_python_3_8(segmenter, scenes, tmp_path, tile):
    vitedge.export_model(segmenter, out := tmp_path / "out", tile=tile)
    frame, script = scenes / "val/images/100.png", out / "bundle/predict.py"
    subprocess.run([PYTHON38, script, "--self-test", "--maps", tmp_path / "m", frame], check=True)
    [own] = vitedge.predict(out, frame)
    assert np.equal(Image.open(tmp_path / "m/100.png"), own.map).mean() > 0.995


@pytest.mark.parametrize(
    "change", [{"interpolation": "bilinear"}, {"resize": (82, 82)}, {"mean": (0.5, 0.5, 0.49)}]
)
def test_the_self_test_still_tells_another_filter_crop_or_level(vit_folder, tmp_path, change):
    framing = {"size": 80, "resize": "squash", "filter": "bicubic", "mean": [0.5]}
    vitedge.export_model(vit_folder, tmp_path, **framing)
    own = asdict(open_artifact(bundle := tmp_path / "bundle").manifest.preprocessing)
    amend_manifest(bundle, {"preprocessing": own | change})
    with pytest.raises(vitedge.VitedgeError, match="preprocessing here differs"):
        vitedge.Predictor(bundle).self_test()


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON38.exists(), reason="needs `make python38`")
def test_a_file_for_a_newer_onnx_runtime_says_which(vit_folder, images, tmp_path):
    model = compressed(load_model(vit_folder), images, {"quantize_weights": {"weights": "int8"}})
    build_bundle(Problem(images, TARGET), model, Recipe("tiny"), bundle := tmp_path / "bundle")
    command = [PYTHON38, bundle / "predict.py", "--self-test"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "needs ONNX Runtime 1.22 or later" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"GPU_CANNOT_CAPTURE": 1}, {"TRT_VERSION": "11.4.1"}])
def test_the_engine_is_built_once_and_serves_a_camera_thread(settings, jetson, copied, colours):
    bundle = copied("jetson-orin-nano", "int8")
    jetson.set(**settings)
    first = jetson.python("predict.py", "--self-test", cwd=bundle)
    assert "passed with tensorrt" in first.stdout and "Building" in first.stderr
    assert ("kernel by kernel" in first.stderr) == ("GPU_CANNOT_CAPTURE" in settings)
    shutil.rmtree(jetson.cache)
    loop = jetson.python("-c", CAMERA_LOOP, colours / "val" / "red" / "0.png", cwd=bundle)
    [built] = jetson.events("built")
    assert loop.stdout == "red\n" and (built["network"], built["flags"]) == (2, [])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.plan", "engine.json"])
def test_a_damaged_engine_in_the_cache_is_built_again(name, jetson, copied):
    bundle = copied("jetson-orin-nano", "fp16")
    assert jetson.python(bundle / "predict.py", "--self-test").returncode == 0
    shutil.rmtree(bundle / "engine")
    [cached] = jetson.cache.rglob(name)
    cached.write_bytes(cached.read_bytes()[:40])
    again = jetson.python(bundle / "predict.py", "--self-test")
    assert "passed with tensorrt" in again.stdout and len(jetson.events("built")) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"TRT_VERSION": "10.16.1"}, ["TensorRT 10.3.0", "TensorRT 10.16.1"]),
        ({"GPU_NAME": "Thor", "GPU_SM": 110}, ["Orin (SM 8.7)", "Thor (SM 11.0)"]),
    ],
)
def test_an_engine_from_another_machine_is_refused_until_rebuilt(change, named, jetson, copied):
    script = copied("jetson-orin-nano", "fp16") / "predict.py"
    assert jetson.python(script, "--self-test").returncode == 0
    jetson.set(**change)
    refused = jetson.python(script, "--self-test")
    assert refused.returncode == 2 and all(text in refused.stderr for text in [*named, "--rebuild"])
    assert jetson.python(script, "--rebuild", "--self-test").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "settings", "said"),
    [
        ("jetson-orin-nano", {"TRT_VERSION": "8.5.2"}, "needs TensorRT 10.0 or later"),
        ("jetson-xavier-nx", {"TRT_VERSION": "11.4.1"}, "only TensorRT 8 to 10 allow"),
        ("jetson-orin-nano", {"TRT_WRONG": 1}, "200% from the stored"),
        ("jetson-orin-nano", {"LD_LIBRARY_PATH": ""}, "No NVIDIA GPU"),
    ],
)
def test_a_jetson_never_settles_for_less(target, settings, said, jetson, copied, no_gpu):
    jetson.set(**settings)
    done = jetson.python(copied(target, "fp16") / "predict.py", "--self-test")
    assert done.returncode and not done.stdout and said in done.stderr


def test_the_stored_files_serve_a_port(made_for):
    import onnxruntime

    folder = made_for("onnxruntime", "fp32")
    pixels = np.fromfile(folder / "self_test" / "1.pixels.f32", "<f4").reshape(1, 3, 32, 32)
    [logits] = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"pixels": pixels})
    stored = np.fromfile(folder / "self_test" / "1.logits.f32", "<f4")
    np.testing.assert_allclose(logits[0], stored, atol=1e-5)


def test_the_self_test_tells_wrong_preprocessing_from_a_damaged_file(copied):
    bundle = copied("onnxruntime", "fp32")
    picture, manifest = bundle / "self_test" / "0.png", bundle / "manifest.json"
    before = file_sha256(picture)
    Image.open(picture).rotate(180).save(picture)
    with pytest.raises(vitedge.InputError, match=r"0\.png does not match"):
        vitedge.Predictor(bundle).self_test()
    manifest.write_text(manifest.read_text().replace(before, file_sha256(picture)))
    with pytest.raises(vitedge.VitedgeError, match="preprocessing here differs"):
        vitedge.Predictor(bundle).self_test()


@given(height=st.integers(1, 70), width=st.integers(1, 70), seed=st.integers(0, 9))
def test_every_layout_of_a_frame_gives_the_same_logits(predictor, height, width, seed):
    rgb = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    wide, grey = rgb.astype(np.uint16), rgb[:, :, 0]
    same = [
        predictor.logits(rgb[:, :, ::-1], order="BGR"),
        predictor.logits(np.dstack([rgb[:, :, ::-1], grey]), order="bgr"),
        predictor.logits(np.asfortranarray(rgb)),
        predictor.logits((wide * 257).astype(">u2")),
        predictor.logits(np.rint(wide * (4095 / 255)).astype(np.uint16), bits=12),
    ]
    np.testing.assert_array_equal(same, [predictor.logits(rgb)] * len(same))
    monos = [grey, grey[:, :, None], grey.astype(np.uint16) * 257]
    expected = predictor.logits(np.dstack([grey] * 3))
    np.testing.assert_array_equal([predictor.logits(each) for each in monos], [expected] * 3)


def test_a_frame_gives_what_its_file_does(predictor, colours):
    path = colours / "val" / "blue" / "0.png"
    from_frame, from_file = predictor(np.asarray(Image.open(path))), predictor.predict_file(path)
    assert (from_frame.label, from_frame.score) == ("blue", from_file.score)
    assert camera_frame(np.full((1, 1), 32896, np.uint16), "rgb", None).levels == 128


@pytest.mark.parametrize(
    ("frame", "options", "said"),
    [
        (np.zeros((9, 9, 3), np.float32), {}, "range is unknown"),
        (None, {}, "shape"),
        (np.zeros((3, 9, 9), np.uint8), {}, "channels last"),
        (np.zeros((0, 9), np.uint8), {}, "shape"),
        (np.zeros((9, 9, 3), np.uint8), {"order": "yuv"}, "'rgb' or 'bgr'"),
        (np.zeros((9, 9), np.uint8), {"bits": 12}, "`bits` is 12"),
        (np.full((9, 9), 4096, np.uint16), {"bits": 12}, "12 bits cannot"),
    ],
)
def test_a_frame_that_is_ambiguous_is_refused(predictor, frame, options, said):
    with pytest.raises(vitedge.InputError, match=said):
        predictor.predict(frame, **options)


def test_the_model_card_holds_the_figures_and_keeps_labels_as_text(vit_folder, tmp_path):
    model = shutil.copytree(vit_folder, tmp_path / "model")
    config = (model / "config.json").read_text()
    (model / "config.json").write_text(config.replace('"red"', '"<b>`r`\\n# [e](d)"'))
    results = vitedge.export_model(model, tmp_path, target="jetson-orin-nano")
    card = (tmp_path / "bundle" / "MODEL_CARD.md").read_text()
    assert "`` <b>`r`\\n# [e](d) ``" in card and results.variants[0].sha256 in card
    assert all(text in card for text in ("`mit`", "FP16, with TensorRT 10.0", "was not measured"))
