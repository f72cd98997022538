"""`--reject-unknown` and `drift`."""

import json
import shutil
import subprocess
import sys

import av
import numpy as np
import onnxruntime
import openvino
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageFilter
from scipy.stats import beta, ks_2samp
from tiny import COLOURS, compressed, pixels_of, write_colours

import vitedge
from vitedge.deploy.graph import Graph
from vitedge.deploy.novelty import add_features_output, add_novelty_output, fit_novelty
from vitedge.deploy.onnx_file import write_graph
from vitedge.deploy.targets import find_target
from vitedge.models.framing import usual_preprocessing
from vitedge.models.graphs.files import read_graph
from vitedge.models.loading import load_model
from vitedge.pipeline.last_step import QUANTILES, FamiliarImages
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.blank import BlankTest
from vitedge.runtime.drift import MEASURES, Familiar, detect_drift

QUICK = {"baselines": ["none"], "analysis": False, "recipe": "int8"}
GATE = {"ok_class": "red", "max_escape": 0.2}


@pytest.fixture(scope="module")
def made(vit_folder, cnn_folder, colours, tmp_path_factory):
    out = tmp_path_factory.mktemp("unknown")
    options = {"baselines": [str(cnn_folder)], "recipe": "int8", **GATE}
    return out, vitedge.compress(vit_folder, colours, out, reject_unknown=0.05, **options)


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    write_colours(folder := tmp_path_factory.mktemp("more"), 34, seed=7)
    return folder


@pytest.fixture(scope="module")
def typical(colours):
    """The red image that is nearest to its class's tint. One in twenty is rejected by design."""

    def apart(path):
        return np.abs(np.mean(Image.open(path), (0, 1)) - COLOURS["red"]).max()

    return min((colours / "val/red").iterdir(), key=apart)


def flat(colour):
    return np.full((50, 70, 3), colour, np.uint8)


@pytest.mark.slow
@given(seed=st.integers(0, 99), rate=st.sampled_from([0.02, 0.1]), has_classes=st.booleans())
def test_the_rate_holds_on_new_images_and_other_classes_are_rejected(seed, rate, has_classes):
    random = np.random.default_rng(seed)
    means = random.normal(0, 1, (8, 48))

    def drawn(classes):
        return means[classes] + random.normal(0, 0.7, (len(classes), 48))

    classes = np.arange(600) % 6
    names = list(map(str, classes * has_classes))
    folds, is_blank = np.arange(600) // 60, np.zeros(600, bool)
    test, held_out = fit_novelty(drawn(classes), names, folds, drawn([7] * 9), rate, is_blank)
    assert (held_out > 1).mean() == pytest.approx(rate, abs=0.004)
    assert (test(drawn(np.arange(6000) % 6)) > 1).mean() == pytest.approx(rate, abs=rate**0.5 / 7)
    assert (test(drawn([6, 7] * 50)) > 1).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("spread", [0.03, 0.7])
def test_openvino_keeps_the_small_distances_of_tight_classes(spread, precision):
    random, classes = np.random.default_rng(0), np.arange(300) % 6
    means, folds, is_blank = random.normal(0, 1, (7, 192)), np.arange(300) // 30, classes < 0
    fitted, new = means[classes] + random.normal(0, spread, (2, 300, 192))
    test, _ = fit_novelty(fitted, list(map(str, classes)), folds, means[6:], 0.02, is_blank)
    (graph := Graph()).op("Flatten", "pixels")
    never_blank = BlankTest(-1, 0, (-1e4,) * 3, (1e4,) * 3), usual_preprocessing((8, 8))
    add_novelty_output(model := graph.finish((8, 8), 192), test, *never_blank, precision)
    core, new = openvino.Core(), np.vstack([new, means[6:]])
    has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    hint = {"INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" and has_bf16 else "f32"}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", hint)
    found = compiled(new.reshape(-1, 3, 8, 8).astype(np.float32))["novelty"]
    assert found[:, 0] == pytest.approx(test(new), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_cnn", "target", "step"),
    [
        (False, "onnxruntime", None),
        (False, "onnxruntime", {"quantize": {"mode": "dynamic", "smoothing": False}}),
        (False, "onnxruntime", {"quantize_weights": {"method": "rtn", "weights": "int8"}}),
        (False, "tensorrt@10.3", {"quantize": {"float_layers": [], "smoothing": False}}),
        (True, "onnxruntime", {"quantize": {"prefer": "size", "smoothing": False}}),
        (True, "tensorrt@8.5", None),
    ],
)
def test_the_features_are_what_the_head_reads(
    is_cnn, target, step, vit_folder, cnn_folder, images, colours, tmp_path
):
    model, where = load_model(cnn_folder if is_cnn else vit_folder), find_target(target)
    pixels = pixels_of(model, colours / "val")
    expected = model.network.features(pixels)
    compressed(model, images, *filter(None, [step]), calibration={"images": 16}, target=where)
    write_graph(model, tmp_path / "model.onnx", where.rules)
    add_features_output(graph := read_graph(tmp_path / "model.onnx"))
    _, found = (
        CpuSession(graph.SerializeToString(), for_gpu=where.on_gpu).outputs(pixels.numpy()).values()
    )
    assert torch.cosine_similarity(torch.from_numpy(found), expected).min() > 0.97


@pytest.mark.slow
def test_every_model_of_the_run_rejects_what_is_blank_or_noise_and_passes_none_of_it(made, more):
    out, results = made
    random = np.random.default_rng(5)
    noise = [random.integers(256, size=(side, side, 3), dtype=np.uint8) for side in (32, 200)]
    for variant in results.variants:
        predictor = vitedge.Predictor(out / variant.bundle)
        for frame in (flat(0), flat(255), flat(117), flat(COLOURS["red"]), *noise):
            said = predictor(frame)
            assert (said.known, said.passed, said.novelty > 1) == (False, False, True), variant.name
        assert np.mean([predictor.predict_file(x).known for x in more.rglob("*.png")]) > 0.85
        assert variant.unknown.total == results.data.scoring_images == 15
        assert sum(each.unknown for each in variant.classes) == variant.unknown.count
        assert variant.unknown.count <= 5 and variant.top1 >= 90
    assert "unknown" in (out / "report.html").read_text()
    assert "novelty" in (out / "bundle/MODEL_CARD.md").read_text()


@pytest.mark.slow
def test_the_logits_are_those_of_a_run_without_it_which_is_not_given_its_bundle(
    made, vit_folder, colours, tmp_path
):
    shutil.copytree(made[0], tmp_path / "run")
    vitedge.compress(vit_folder, colours, tmp_path / "run", **QUICK, **GATE)
    pixels = {"pixels": pixels_of(load_model(vit_folder), colours / "val").numpy()}
    files = (each / "bundle/model.onnx" for each in (made[0], tmp_path / "run"))
    (with_test, _), (without,) = (onnxruntime.InferenceSession(x).run(None, pixels) for x in files)
    np.testing.assert_allclose(with_test, without, atol=1e-4)
    assert "known" not in next(vitedge.predict(tmp_path / "run", colours / "val")).as_line(True)
    with pytest.raises(vitedge.InputError, match="--reject-unknown"):
        vitedge.drift(tmp_path / "run", colours / "val")


def test_each_way_to_predict_gives_the_same_novelty(made, typical, tmp_path, run):
    Image.fromarray(flat(0)).save(black := tmp_path / "black.png")
    paths = [typical, black]
    script = [sys.executable, made[0] / "bundle/predict.py", "--json", *paths]
    own = [json.loads(line) for line in subprocess.check_output(script, text=True).splitlines()]
    assert own == [
        json.loads(x) for x in run("predict", made[0], *paths, "--json").out.splitlines()
    ]
    assert [(each["known"], each["passed"]) for each in own] == [(True, True), (False, False)]
    assert run("predict", made[0], black).out.endswith("\treject\tunknown\n")
    with av.open(str(tmp_path / "a.mkv"), "w") as clip:
        stream = clip.add_stream("ffv1", 10, width=40, height=40, pix_fmt="bgr0")
        for path in paths:
            clip.mux(stream.encode(av.VideoFrame.from_image(Image.open(path).resize((40, 40)))))
        clip.mux(stream.encode())
    *frames, whole = vitedge.predict(made[0], tmp_path / "a.mkv", smooth=2)
    assert [each.known for each in frames] == [True, False] and not whole.passed
    assert whole.novelty == pytest.approx(np.mean([each["novelty"] for each in own]), rel=0.01)
    assert vitedge.drift(made[0], tmp_path / "a.mkv").images == 1


@pytest.mark.slow
@pytest.mark.parametrize("target", ["openvino", "jetson-orin-nano", "jetson-xavier-nx"])
def test_other_engines_give_it_too(
    target, vit_folder, colours, typical, tmp_path, board, jetson, no_gpu
):
    vitedge.compress(vit_folder, colours, tmp_path, target=target, reject_unknown=0.05, **QUICK)
    Image.fromarray(flat(0)).save(black := tmp_path / "black.png")
    paths, device = [typical, black], None if target == "openvino" else "board"
    if target == "jetson-xavier-nx":
        board.set(TRT_VERSION="8.5.2", TRT_ONLY_TRTEXEC=1)
    on_cpu = vitedge.Predictor(tmp_path, engine="onnxruntime")
    expected = [on_cpu.predict_file(path).novelty for path in paths]
    found = [each.novelty for each in vitedge.predict(tmp_path, paths, device=device)]
    assert found == pytest.approx(expected, rel=0.2, abs=0.1) and found[0] < 1 < found[1]
    if target == "jetson-xavier-nx":
        assert "novelty/ReduceSum" in board.events("built")[0]["flags"]["layerPrecisions"]


@pytest.mark.slow
def test_a_cascade_passes_on_what_its_sure_quick_stage_does_not_know(
    vit_folder, colours, typical, tmp_path
):
    cascade = {"threshold": 0.0, "passes": [{"drop_blocks": {"remove": [2, 3]}}]}
    (recipe := tmp_path / "two.yaml").write_text(
        yaml.safe_dump({"passes": ["quantize"], "cascade": cascade})
    )
    options = QUICK | {"recipe": recipe, "reject_unknown": 0.05}
    vitedge.compress(vit_folder, colours, tmp_path / "run", **options)
    both, quick = (vitedge.Predictor(tmp_path / x) for x in ("run", "run/bundle/quick"))
    familiar = np.asarray(Image.open(typical))
    assert both(familiar) == quick(familiar) and both(familiar).known
    assert both(flat(0)).known is False and both(flat(0)).novelty != quick(flat(0)).novelty


@pytest.mark.slow
def test_what_is_made_from_the_bundle_keeps_the_test_or_is_refused(vit_folder, colours, tmp_path):
    first = vitedge.finetune(vit_folder, colours, tmp_path / "a", reject_unknown=0.01, epochs=1)
    assert any("it takes 99 to hold a rate of 0.01" in each for each in first.warnings)
    vitedge.compress(tmp_path / "a", colours, tmp_path / "b", **QUICK)
    assert vitedge.Predictor(tmp_path / "b")(flat(0)).known is False
    for source, options in ((tmp_path / "a", {}), (tmp_path / "a", {"size": 16, "data": colours})):
        vitedge.export_model(source, tmp_path / "c", **options)
        assert vitedge.Predictor(tmp_path / "c")(flat(0)).known is False
    (tmp_path / "a/results.json").unlink()  # it says where the images are
    with pytest.raises(vitedge.InputError, match="unknown images holds for one file only"):
        vitedge.export_model(tmp_path / "a", tmp_path / "c", size=16)
    vitedge.compress(vitedge.load_model(tmp_path / "a"), colours, tmp_path / "b", **QUICK)
    assert vitedge.Predictor(tmp_path / "b")(flat(0)).known is False
    vitedge.compress(tmp_path / "a", colours, tmp_path / "d", reject_unknown=0, **QUICK)
    compared = vitedge.compare(tmp_path / "b", tmp_path / "d", colours)
    assert "no test for unknown images" in compared.verdict and compared.budget.met is False
    assert (compared.old.unknown.total, compared.new.unknown) == (compared.images, None)


@pytest.mark.slow
def test_a_recipe_that_trains_leaves_few_images_and_says_so(vit_folder, colours, tmp_path):
    (recipe := tmp_path / "a.yaml").write_text(
        "passes: [prune_heads: {ratio: 0.25}, distill: {epochs: 1}]"
    )
    vitedge.finetune(vit_folder, colours, tmp_path / "own", mode="probe")
    options = QUICK | {"recipe": recipe, "reject_unknown": 0.02}
    results = vitedge.compress(tmp_path / "own", colours, tmp_path / "run", **options)
    assert any("it takes 49 to hold" in each for each in results.warnings)


@pytest.mark.slow
def test_padding_does_not_hide_a_blank_frame(vit_folder, colours, typical, tmp_path):
    vitedge.finetune(vit_folder, colours, tmp_path, mode="probe", resize="pad", reject_unknown=0.05)
    predictor = vitedge.Predictor(tmp_path)
    for colour in (COLOURS["red"], *np.random.default_rng(0).integers(256, size=(100, 3))):
        assert not any(
            predictor(np.full((*shape, 3), colour, np.uint8)).known
            for shape in ((54, 96), (96, 72))
        )
    assert predictor.predict_file(typical).known


def test_the_self_test_holds_the_novelty_to_what_is_stored(made, monkeypatch):
    predictor, outputs = vitedge.Predictor(made[0]), CpuSession.outputs
    assert predictor.self_test().images == 3
    monkeypatch.setattr(
        CpuSession, "outputs", lambda *given: outputs(*given) | {"novelty": np.zeros((1, 1))}
    )
    with pytest.raises(vitedge.VitedgeError, match="its novelties are not the stored ones"):
        predictor.self_test()


@pytest.mark.slow
def test_an_embedding_needs_no_labels_for_it(vit_folder, photos, tmp_path):
    (tmp_path / "flat").mkdir()
    for at, path in enumerate(sorted(photos.rglob("*.png"))):
        shutil.copy(path, tmp_path / "flat" / f"{at}.png")
    options = {"output": "embedding", "reject_unknown": 0.05, **QUICK}
    results = vitedge.compress(vit_folder, tmp_path / "flat", tmp_path / "run", **options)
    said = vitedge.Predictor(tmp_path / "run")(flat(0))
    assert (said.known, len(said.embedding)) == (False, 32)
    assert results.variants[1].unknown.rate < 0.2


def test_what_cannot_work_is_refused_first(run, vit_folder, colours, images, tmp_path):
    for rate in (1e-320, 2, "nan"):
        done = run(
            "compress", vit_folder, "--data", colours, "--out", tmp_path, "--reject-unknown", rate
        )
        assert done.code == 2 and "such as 0.02" in done.err and not list(tmp_path.iterdir())
    with pytest.raises(vitedge.InputError, match="which cuda does not run"):
        FamiliarImages(images, 0.02, find_target("cuda"))
    familiar = FamiliarImages(images, 0.02, find_target("onnxruntime"))
    (card := load_model(vit_folder).card).trained_on = [image.digest for image in images]
    with pytest.raises(vitedge.InputError, match="that the model has not learned"):
        familiar.check(card)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda image: image, None),
        (lambda image: ImageEnhance.Brightness(image).enhance(0.8), "darker"),
        (lambda image: image.filter(ImageFilter.GaussianBlur(2)), "blurrier"),
    ],
)
def test_drift_is_named_here_and_on_the_device(change, cause, made, more, tmp_path, run):
    for at, path in enumerate(sorted(more.rglob("*.png"))):
        change(Image.open(path)).save(tmp_path / f"{at}.png")
    done = run("drift", made[0], tmp_path, "--json")
    found = json.loads(done.out)
    assert (done.code, found["drifted"], found["images"]) == (3 * bool(cause), bool(cause), 102)
    assert cause in found["causes"] if cause else found["unknown_rate"] < 0.15
    script = [sys.executable, made[0] / "bundle/predict.py", "--drift", "--json", tmp_path]
    there = subprocess.run(script, capture_output=True, text=True)
    assert (there.returncode, json.loads(there.stdout)) == (done.code, found)
    with pytest.raises(vitedge.InputError, match="That is one frame"):
        vitedge.Predictor(made[0]).drift(flat(0))
    frames = (np.asarray(Image.open(path))[:, :, ::-1] for path in tmp_path.iterdir())
    assert vitedge.Predictor(made[0]).drift(frames, order="bgr").causes == found["causes"]


def test_scoring_images_that_are_mostly_unknown_get_a_warning(made, more, tmp_path):
    (tmp_path / "red").mkdir()
    for path in (more / "red").glob("?.png"):
        ImageEnhance.Brightness(Image.open(path)).enhance(0.2).save(tmp_path / "red" / path.name)
    assert "rejects 10 of the 10 test images" in vitedge.evaluate(made[0], tmp_path).warnings[-1]
    assert not any("as unknown" in each for each in made[1].warnings)


def test_shifts_are_scipys_and_false_alarms_are_rare():
    random, alarms = np.random.default_rng(0), 0

    def drawn(count):
        return random.uniform(0, 1 / 0.98, (count, 3))

    for _ in range(300):
        old, new = drawn(300), drawn(100)
        quantiles = {x: np.quantile(y, QUANTILES) for x, y in zip(MEASURES, old.T, strict=True)}
        found = detect_drift(new, familiar := Familiar(0.02, 300, quantiles))
        alarms += found.drifted
        expected = ks_2samp(new[:, 1], old[:, 1]).statistic
        assert abs(found.shifts["brightness"]) == pytest.approx(expected, abs=0.01)
    assert alarms <= 6
    new[:14, 0] = 3
    assert "more often unknown" in detect_drift(new, familiar).causes
    assert "too few" in str(detect_drift(new[:1], familiar))


@pytest.mark.parametrize("images", [14, 100, 1000])
def test_a_threshold_from_few_images_is_allowed_its_own_error(images):
    """The true rate beyond an order statistic has a Beta distribution."""
    beyond = max(int(0.02 * (images + 1)), 1)
    unlucky = beta.ppf(0.99, beyond, images + 1 - beyond)
    assert not Familiar(0.02, images, {}).is_exceeded(unlucky, 10**6)
    assert Familiar(0.02, images, {}).is_exceeded(2 * unlucky, 10**6)
