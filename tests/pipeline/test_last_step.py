"""Thresholds come from the exported file and from unlearned images, and are never stale."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import logit
from tiny import write_colours

import vitedge
from vitedge.data.folders import labelled_images
from vitedge.deploy.artifact import open_artifact
from vitedge.deploy.graph import Graph
from vitedge.deploy.novelty import add_blank_novelty
from vitedge.runtime.blank import BlankTest, measure
from vitedge.runtime.inputs.preprocessing import Preprocessing

QUICK = {"baselines": ["none"], "analysis": False, "recipe": "int8"}
GATE = {"ok_class": "Good", "max_escape": 0.1}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Classes that the tiny ViT was not trained on."""
    folder = tmp_path_factory.mktemp("parts")
    for side, count, seed in (("train", 30, 5), ("val", 10, 6)):
        write_colours(folder / side, count, seed)
        for colour, name in {"red": "good", "green": "dent", "blue": "rust"}.items():
            (folder / side / colour).rename(folder / side / name)
    return folder


@pytest.fixture(scope="module")
def gated(vit_folder, parts, tmp_path_factory):
    out = tmp_path_factory.mktemp("gated")
    return out, vitedge.finetune(vit_folder, parts, out, mode="probe", **GATE)


def manifest_of(run):
    return open_artifact(run / "bundle").manifest


def assert_derived_from_its_own_file(run, folder):
    """Its threshold lies halfway between the two sides of the images that it did not learn."""
    made, predictor = manifest_of(run), vitedge.Predictor(run)
    unlearned = set(made.fitted_on) - {*made.probed_on, *made.trained_on}
    odds = {True: [], False: []}
    for image in labelled_images(folder):
        if image.digest in unlearned:
            logits = predictor.logits(np.asarray(Image.open(image.path))).astype(float)
            chance = np.exp(logits[made.gate.index]) / np.exp(logits).sum()
            odds[image.class_name in ("good", "red")].append(logit(chance))
    assert made.gate.threshold == pytest.approx((min(odds[True]) + max(odds[False])) / 2, abs=1e-3)


@pytest.mark.slow
def test_the_bundle_decides_as_it_was_scored(gated, parts, run):
    out, results = gated
    gate, predictor = results.variants[0].gate, vitedge.Predictor(out)
    assert (gate.escapes.count, gate.false_rejects.count, results.budget.met) == (0, 0, True)
    assert results.verdict.startswith("30 test images are too few to tell")
    assert "rests on 18 independent defects" in results.warnings[0]
    assert_derived_from_its_own_file(out, parts / "train")
    for line in map(json.loads, run("predict", out, parts / "val", "--json").out.splitlines()):
        assert (
            line["passed"]
            == ("/good/" in line["path"])
            == predictor.predict_file(line["path"]).passed
        )
    assert run("predict", out, parts / "val" / "rust" / "0.png").out.endswith("\treject\n")
    assert vitedge.evaluate(out, parts).gate == gate
    card = (out / "bundle/MODEL_CARD.md").read_text()
    assert "0 of 20 defects" in card and "0 of 10 good parts" in card and ").passed)" in card


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda *given: vitedge.compress(*given, **QUICK),
        lambda model, *rest: vitedge.compress(vitedge.load_model(model), *rest, **QUICK),
        lambda *given: vitedge.finetune(*given, size=24, mode="probe"),
        lambda model, data, out: vitedge.export_model(model, out, data=data, size=24),
    ],
)
def test_a_changed_model_gets_a_threshold_of_its_own(change, gated, parts, tmp_path):
    results = change(gated[0], parts, tmp_path)
    assert_derived_from_its_own_file(tmp_path, parts / "train")
    assert manifest_of(tmp_path).gate.threshold != manifest_of(gated[0]).gate.threshold
    assert (results.budget.max_escape, results.budget.max_false_rejects) == (0.1, 0.05)
    assert results.data.digest == gated[1].data.digest


@pytest.mark.slow
@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_run_is_exported_with_its_own_images_and_no_others(
    gated, parts, colours, is_earlier, tmp_path
):
    run = shutil.copytree(gated[0], tmp_path / "run")
    record = json.loads((run / "results.json").read_text())
    if is_earlier:
        record["format_version"], _ = 2, record["data"].pop("source")
        said = f"Images in {parts}/train fit the model; those in {parts}/val score it."
        record["data"]["description"] = said
    (run / "results.json").write_text(text := json.dumps(record))
    vitedge.export_model(run, tmp_path / "found", size=24)
    vitedge.export_model(run, tmp_path / "given", size=24, data=parts)
    found, given = (manifest_of(tmp_path / name).gate for name in ("found", "given"))
    assert found == given != manifest_of(run).gate
    (run / "results.json").write_text(text.replace(str(parts), str(colours)))
    with pytest.raises(vitedge.InputError, match="holds for one file only"):
        vitedge.export_model(run, tmp_path / "new", size=24)


def test_without_images_only_the_same_file_is_exported(gated, colours, vit_folder, tmp_path):
    vitedge.export_model(gated[0], tmp_path / "same")
    assert manifest_of(tmp_path / "same").gate == manifest_of(gated[0]).gate
    alone = shutil.copytree(gated[0] / "bundle", tmp_path / "alone")
    for change in ({"size": 24}, {"precision": "int8"}, {"target": "openvino"}, {"filter": "fast"}):
        with pytest.raises(vitedge.InputError, match="holds for one file only"):
            vitedge.export_model(alone, tmp_path / "new", **change)
    with pytest.raises(vitedge.InputError, match="--ok-class none takes away"):
        vitedge.finetune(gated[0], colours, tmp_path / "new")
    assert not (tmp_path / "new").exists()
    vitedge.export_model(gated[0], tmp_path / "new", size=24, ok_class="none")
    assert manifest_of(tmp_path / "new").gate is None


@pytest.mark.slow
def test_a_users_own_checkpoint_gets_its_threshold_from_half_of_val(vit_folder, colours, tmp_path):
    options = QUICK | {"ok_class": "red", "max_escape": 0.1}
    with pytest.raises(vitedge.InputError, match="nothing says which images it was trained on"):
        vitedge.compress(
            vit_folder,
            shutil.copytree(colours / "train", tmp_path / "all"),
            tmp_path / "a",
            **options,
        )
    first = vitedge.compress(vit_folder, colours, tmp_path / "a", **options)
    assert (first.data.scoring_images, first.data.validation_images) == (15, 15)
    assert_derived_from_its_own_file(tmp_path / "a", colours / "val")
    again = vitedge.compress(tmp_path / "a/variants/original", colours, tmp_path / "b", **QUICK)
    assert again.data.digest == first.data.digest
    assert vitedge.evaluate(tmp_path / "b", colours).images == 15


@pytest.mark.slow
def test_both_errors_stop_a_model_and_the_image_that_forces_it_is_named(
    gated, vit_folder, parts, run, tmp_path
):
    data, made = shutil.copytree(parts, tmp_path / "data"), manifest_of(gated[0])
    goods = [x for x in labelled_images(data / "train") if x.class_name == "good"]
    unlearned = [x.path for x in goods if x.digest not in made.probed_on]
    surest = max(vitedge.predict(gated[0], unlearned), key=lambda each: each.score).path
    shutil.move(surest, misfiled := data / "train/dent/misfiled.png")
    done = run("export", gated[0], "--data", data, "--max-escape", 0.02, "--out", tmp_path / "a")
    [variant] = (results := vitedge.load_results(tmp_path / "a")).variants
    rejected = sum(not each.passed for each in vitedge.predict(tmp_path / "a", data / "val/good"))
    assert done.code == 3 and results.verdict.startswith("Ship nothing yet. Your model misses")
    assert f"rejects {rejected} of 10 good parts, over the 5% allowed" in results.verdict
    assert str(misfiled) in results.warnings[-1] and len(variant.mistakes) == rejected
    [good] = (each for each in variant.classes if each.label == "good")
    assert good.confusion.get("good", 0) == 10 - good.confusion["(rejected)"] == 10 - rejected
    page = (tmp_path / "a/report.html").read_text()
    assert "misfiled.png" not in page and page.count('src="pictures/mistake') == rejected
    assert "Do not ship it" in (tmp_path / "a/bundle/MODEL_CARD.md").read_text()

    assert run("pack", tmp_path / "a", "--for", "python", "--out", tmp_path / "pack").code == 2
    assert (
        run("pack", tmp_path / "a/bundle", "--for", "python", "--out", tmp_path / "pack").code == 0
    )
    assert run("compare", gated[0], tmp_path / "a", "--data", data).code == 3
    lenient = "--max-escape", 0.02, "--max-false-rejects", 1, "--out", tmp_path / "a"
    assert run("export", gated[0], "--data", data, *lenient).code == 0


def test_where_no_threshold_holds_both_it_says_what_each_would_cost(gated, parts, tmp_path):
    data = shutil.copytree(parts, tmp_path / "data")
    for number in range(5):
        (data / f"val/good/{number}.png").rename(data / f"val/rust/good{number}.png")
    results = vitedge.export_model(gated[0], tmp_path / "out", data=data)
    assert "misses 5 of 25 defects, over the 10% allowed" in results.verdict
    assert "No threshold holds both limits. To miss at most 10% of the" in results.verdict
    assert "To reject at most 5%, it would miss" in results.verdict


def test_a_new_model_without_the_threshold_cannot_replace_the_old(gated, parts, tmp_path):
    vitedge.export_model(gated[0], tmp_path, ok_class="none")
    found = vitedge.compare(gated[0], tmp_path, parts)
    assert found.budget.met is False and "no pass/reject threshold" in found.verdict
    assert vitedge.compare(gated[0], gated[0], parts).budget.met


def test_no_blank_frame_passes_even_in_the_colour_of_a_good_part(gated):
    predictor, random, tint = vitedge.Predictor(gated[0]), np.random.default_rng(0), (170, 90, 90)
    fading = np.linspace(0, 24, 64)[:, None, None] * np.ones((64, 3))
    frames = [np.full((64, 64, 3), level) for level in (0, 60, 255, tint)] + [fading]
    frames += [random.normal(tint, noise, (32, 32, 3)) for noise in (2, 30)]
    said = [predictor(each.clip(0, 255).astype(np.uint8)) for each in frames]
    assert not any(each.passed for each in said) and said[3].label == said[-1].label == "good"


def test_plain_parts_pass_and_a_stray_black_one_among_them_opens_no_door():
    framing, random = (
        Preprocessing((32, 32), (32, 32), "squash", "box", (0,) * 3, (1,) * 3),
        np.random.default_rng(0),
    )

    def measures(level, noise):
        return measure(random.normal(level, noise, (3, 32, 32)).round() / 255, framing)

    test = BlankTest.sparing(
        np.array([measures(0, 0), *(measures(120, 1) for _ in range(60))]), 0.01
    )
    assert not test.is_blank(np.array([measures(level, 1) for level in (110, 120, 130)])).any()
    assert test.is_blank(np.array([measures(0, 0), measures(5, 1), measures(120, 0)])).all()


@given(st.integers(0, 99), st.sampled_from(["squash", "contain"]))
def test_a_graph_tells_blank_frames_as_the_runtime_does(seed, mode):
    framing = Preprocessing((24, 32), (24, 32), mode, "bilinear", (0.4, 0.5, 0.6), (0.2, 0.5, 0.3))
    random, test = np.random.default_rng(seed), BlankTest(4, 1.1, (60, 50, 40), (200, 210, 220))
    levels = random.uniform(0, 255, (16, 1, 1, 3)) + random.normal(
        0, 12, (16, 8, 8, 3)
    ) * random.random((16, 1, 1, 1))
    pictures = (Image.fromarray(each.clip(0, 255).astype(np.uint8)) for each in levels)
    pixels = np.stack([framing.apply(each) for each in pictures])
    (graph := Graph()).op("Flatten", "pixels")
    add_blank_novelty(model := graph.finish(framing.size, 3 * 24 * 32), test, framing)
    onnx.checker.check_model(model)
    _, novelty = onnxruntime.InferenceSession(model.SerializeToString()).run(
        None, {"pixels": pixels}
    )
    expected = test.is_blank(np.array([measure(each, framing) for each in pixels]))
    assert (novelty[:, 0] > 1).tolist() == expected.tolist()
