"""A cascade from a recipe, through everything that runs a bundle."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax

import vitedge
from vitedge.data.folders import labelled_images
from vitedge.deploy.artifact import open_artifact
from vitedge.measure.timing import Traffic
from vitedge.models.loading import load_model
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import load_recipe
from vitedge.runtime.decoding import confidence, log_odds
from vitedge.training.problem import Problem

ALONE = {"baselines": ["none"], "threads": 1}
QUICK = [{"resize": {"size": 16}}, {"drop_blocks": {"remove": [1, 2, 3]}}]


def write_recipe(path, threshold, **more):
    cascade = {"threshold": threshold, "passes": QUICK, **more}
    path.write_text(yaml.safe_dump({"name": "two", "passes": ["quantize"], "cascade": cascade}))
    return path


def plain_logits(bundle, images):
    """By ONNX Runtime alone."""
    session = onnxruntime.InferenceSession(bundle / "model.onnx")
    load = open_artifact(bundle).manifest.preprocessing.load
    return np.concatenate([session.run(None, {"pixels": load(i.path)[None]})[0] for i in images])


@pytest.fixture(scope="module")
def scored(colours):
    return labelled_images(colours / "val")


@pytest.fixture(scope="module")
def made(vit_folder, colours, scored, tmp_path_factory):
    """Its threshold passes on the least sure 12 of the 30 test images."""
    folder = tmp_path_factory.mktemp("cascade")
    (alone := folder / "quick.yaml").write_text(yaml.safe_dump({"passes": QUICK}))
    vitedge.compress(vit_folder, colours, folder / "quick", recipe=alone, analysis=False, **ALONE)
    ranked = np.sort(softmax(plain_logits(folder / "quick/bundle", scored), axis=1))
    threshold = float(np.sort(ranked[:, -1] - ranked[:, -2])[11:13].mean())
    recipe = write_recipe(folder / "two.yaml", threshold)
    results = vitedge.compress(vit_folder, colours, folder / "run", recipe=recipe, **ALONE)
    return folder / "run", results, threshold


@pytest.fixture(scope="module")
def expected(made, scored):
    run, _, threshold = made
    quick, last = (plain_logits(run / name, scored) for name in ("bundle/quick", "bundle"))
    ranked = np.sort(softmax(quick, axis=1))
    return np.where((ranked[:, -1] - ranked[:, -2] < threshold)[:, None], last, quick)


@pytest.mark.slow
def test_each_image_is_answered_by_the_stage_that_is_sure(made, scored, expected):
    predictor, paths = vitedge.Predictor(made[0]), [image.path for image in scored]
    frames = (np.asarray(Image.open(path)) for path in paths)
    np.testing.assert_allclose([predictor.logits(frame) for frame in frames], expected, atol=1e-4)
    scores = pytest.approx(softmax(expected, axis=1).max(1), abs=1e-4)
    assert [each.score for each in vitedge.predict(made[0], paths)] == scores
    script = [sys.executable, made[0] / "bundle/predict.py", "--self-test", "--json", *paths]
    test, *lines = map(json.loads, subprocess.check_output(script, text=True).splitlines())
    assert test["passed"] and [line["score"] for line in lines] == scores


def test_it_is_judged_by_its_mean_with_its_share_and_worst_case_beside_it(made, run, colours):
    out, results, threshold = made
    original, two = results.variants
    assert (two.cascade.passed_on, two.cascade.threshold) == (12 / 30, threshold)
    assert two.speedup == pytest.approx(original.latency_ms.p50 / two.latency_ms.mean)
    assert two.throughput == pytest.approx(1000 / two.latency_ms.mean)
    said = re.search(r"in (\S+) ms on the mean and (\S+) at worst", results.verdict).groups()
    assert [*map(float, said)] == pytest.approx(
        [two.latency_ms.mean, two.cascade.worst_ms], abs=0.05
    )
    files = [out / "bundle/model.onnx", out / "bundle/quick/model.onnx"]
    assert two.size_mb == pytest.approx(sum(file.stat().st_size for file in files) / 1e6)
    for page in ("report.html", "bundle/MODEL_CARD.md"):
        assert "passes on 40% of the images" in (out / page).read_text()
    assert "passed 40.0% of them on" in run("evaluate", out, "--data", colours).said


def test_benchmark_needs_to_know_how_many_images_are_passed_on(made, run, colours):
    done = run("benchmark", made[0], "--data", colours / "val", "--runs", 10, "--json")
    assert json.loads(done.out)[0]["cascade"]["passed_on"] == 12 / 30
    assert "^ The mean" in run("benchmark", made[0], "--data", colours, "--runs", 1).said
    for options, cause in (([], "Give --data"), (["--batch-size", 2], "one image at a time")):
        done = run("benchmark", made[0], *options)
        assert done.code == 2 and cause in done.err


@pytest.mark.slow
def test_it_runs_on_a_device(made, board, colours, scored, expected):
    said = vitedge.predict(made[0], [image.path for image in scored], device="board")
    assert [each.score for each in said] == pytest.approx(
        softmax(expected, axis=1).max(1), abs=1e-4
    )
    [timing] = vitedge.benchmark(
        made[0], device="board", data=colours / "val", runs=8, duration=0.2
    )
    assert timing.cascade.passed_on == 12 / 30 and timing.sustained.frames


def test_a_damaged_quick_stage_is_refused(made, tmp_path):
    bundle = shutil.copytree(made[0] / "bundle", tmp_path / "bundle")
    (bundle / "quick/model.onnx").write_bytes((bundle / "model.onnx").read_bytes())
    with pytest.raises(vitedge.InputError, match=r"quick/model\.onnx does not match"):
        vitedge.Predictor(bundle)
    shutil.rmtree(bundle / "quick")
    with pytest.raises(vitedge.InputError, match=r"quick/manifest\.json is missing"):
        vitedge.benchmark(bundle)


def test_it_is_exported_whole_or_not_at_all(made, run, tmp_path):
    assert run("export", made[0], "--out", tmp_path).code == 0
    before, after = (open_artifact(each / "bundle") for each in (made[0], tmp_path))
    assert (after.sha256, after.inner[0].sha256) == (before.sha256, before.inner[0].sha256)
    done = run("export", made[0], "--precision", "fp32", "--size", 16, "--out", tmp_path / "other")
    assert done.code == 2 and "could change only its last stage" in done.err


@pytest.mark.slow
def test_one_threshold_passes_or_rejects_for_both_stages(
    made, vit_folder, colours, images, tmp_path
):
    recipe = write_recipe(tmp_path / "two.yaml", made[2])
    limits = {"ok_class": "red", "max_escape": 0.01, "analysis": False, **ALONE}
    results = vitedge.compress(vit_folder, colours, tmp_path / "out", recipe=recipe, **limits)
    predictor, manifest = (
        vitedge.Predictor(tmp_path / "out"),
        open_artifact(tmp_path / "out/bundle").manifest,
    )
    gate = manifest.gate
    assert (
        results.variant("two").gate.threshold
        == gate.threshold
        != results.variants[0].gate.threshold
    )
    for image in images:
        frame = np.asarray(Image.open(image.path))
        passed = predictor(frame).passed
        assert passed == (log_odds(predictor.logits(frame), gate.index) > max(gate.threshold, 0))
        assert not passed or image.class_name == "red"


@given(st.lists(st.floats(-30, 30), min_size=2, max_size=6))
def test_confidence_is_the_gap_between_the_two_likeliest_classes(logits):
    *_, second, first = np.sort(softmax(logits))
    assert confidence(np.array(logits)) == pytest.approx(first - second, abs=1e-9)


@given(st.floats(0, 1), st.integers(1, 120))
def test_the_mean_is_exact_however_few_runs_are_timed(share, runs):
    traffic = Traffic(share)
    marks = traffic.marks(runs)
    assert abs(marks.sum() - share * runs) <= 0.5 + 1e-9
    if not marks.all():
        mean = traffic.mean_ms(np.where(marks, 11.0, 1.0), worst_ms=11)
        assert mean == pytest.approx(1 + 10 * share)


def test_its_work_is_the_mean_over_the_images(made):
    run, results, _ = made
    quick, last = (part.manifest.gmacs_exported for part in open_artifact(run / "bundle").parts)
    assert results.variant("two").gmacs_exported == pytest.approx(quick + 12 / 30 * last)


def test_it_remembers_the_images_that_only_its_quick_stage_read(vit_folder, images, tmp_path):
    cascade = {"threshold": 0.5, "passes": ["quantize"], "calibration": {"images": 8}}
    (recipe := tmp_path / "two.yaml").write_text(yaml.safe_dump({"passes": [], "cascade": cascade}))
    made = build_bundle(
        Problem(images), load_model(vit_folder), load_recipe(recipe), tmp_path / "b"
    )
    assert len(made.manifest.fitted_on) == 8
