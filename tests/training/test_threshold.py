import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit, softmax
from scipy.stats import norm
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint

import vitedge
from vitedge.models.loading import load_model
from vitedge.outputs.class_metrics import calibration_error, class_figures, gate_figures
from vitedge.outputs.figures import Answers
from vitedge.runtime.gate import Gate, log_odds
from vitedge.support.constraints import Constraints
from vitedge.training.threshold import defects_needed, pick_threshold, set_gate

LABELS = ["good", "dent", "<b>|=1", "rust"]


@given(pairs=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=60))
def test_each_classes_figures_are_those_of_scikit_learn(pairs):
    truth, said = np.array(pairs).T
    found = class_figures(said, truth, LABELS)
    scores = metrics.precision_recall_fscore_support(
        truth, said, labels=range(4), zero_division=np.nan
    )
    matrix = metrics.confusion_matrix(truth, said, labels=range(4))
    assert [LABELS.index(each.label) for each in found] == sorted(set(truth))
    for each in found:
        at = LABELS.index(each.label)
        precision = np.nan if each.precision is None else each.precision
        np.testing.assert_allclose(
            [precision, each.recall], [100 * scores[0][at], 100 * scores[1][at]]
        )
        assert [each.confusion.get(label, 0) for label in LABELS] == matrix[at].tolist()
        interval = proportion_confint(matrix[at, at], each.images, method="beta")
        np.testing.assert_allclose(each.recall_ci, 100 * np.array(interval), atol=1e-6)


def test_the_calibration_error_is_the_gap_between_scores_and_accuracy():
    answers = Answers(np.zeros((20, 1)), np.repeat([1.0, 0.6], 10), None, None, None)
    assert calibration_error(answers, [0] * 8 + [1] * 2 + [0] * 7 + [1] * 3) == pytest.approx(15)


def test_missed_defects_and_false_rejects_have_one_sided_bounds():
    truth, passed = [0] * 100 + [1] * 299, np.arange(399) < 97
    found = gate_figures(
        Answers(None, None, passed, None, None), np.array(truth), Gate("good", 0, 0.01, 0)
    )
    assert (found.escapes.count, found.escapes.total, found.false_rejects.rate) == (0, 299, 0.03)
    assert found.escapes.upper_bound == pytest.approx(1 - 0.05 ** (1 / 299))
    assert found.false_rejects.upper_bound == pytest.approx(
        proportion_confint(3, 100, 0.1, "beta")[1]
    )
    assert defects_needed(0.01) == 299


def test_log_odds_are_those_of_the_softmax_and_do_not_saturate():
    logits = np.random.default_rng(0).normal(size=(5, 4))
    np.testing.assert_allclose(log_odds(logits, 2), logit(softmax(logits, 1)[:, 2]))
    assert log_odds(np.float32([90, -10]), 0) == 100


def test_the_threshold_holds_new_defects_to_the_rate_in_19_of_20_draws():
    random, is_good = np.random.default_rng(0), np.arange(2200) < 2000
    thresholds = [pick_threshold(random.normal(2 * is_good), is_good, 0.05) for _ in range(400)]
    escapes = norm.sf(thresholds)
    assert np.mean(escapes > 0.05) <= 0.06 and np.median(escapes) > 0.02


@given(
    good=st.lists(st.integers(-9, 9), min_size=1, max_size=9),
    defects=st.lists(st.integers(-9, 9), min_size=1, max_size=9),
)
def test_with_few_defects_it_rejects_them_all_and_no_good_part_needlessly(good, defects):
    odds = np.array(good + defects, float)
    threshold = pick_threshold(odds, np.arange(len(odds)) < len(good), 0.01)
    assert threshold > max(defects)
    assert all((each > threshold) == (each > max(defects)) for each in good)


def test_images_that_trained_the_model_never_set_its_threshold(vit_folder, images):
    def threshold(images, learned):
        model = load_model(vit_folder)
        model.card.trained_on = [image.digest for image in learned]
        set_gate(model, images, Constraints(ok_class="red", max_escape=0.1))
        return model.card.gate.threshold

    few = images[::12]
    learned = [image for image in images if image not in few]
    assert threshold(images, learned) == pytest.approx(threshold(few, []), abs=1e-5)
    assert threshold(images, learned) != pytest.approx(threshold(images, []), abs=1e-3)


@pytest.fixture(scope="module")
def gated(vit_folder, colours, tmp_path_factory):
    out = tmp_path_factory.mktemp("gated")
    return out, vitedge.finetune(
        vit_folder, colours, out, mode="probe", ok_class="Red", max_escape=0.1
    )


def test_the_bundle_decides_as_it_was_scored(gated, colours, run):
    out, results = gated
    gate, predictor = results.variants[0].gate, vitedge.Predictor(out)
    assert (gate.escapes.count, gate.false_rejects.count, results.budget.met) == (0, 0, True)
    assert "met but not proved" in results.verdict
    for line in map(json.loads, run("predict", out, colours / "val", "--json").out.splitlines()):
        assert (
            line["passed"]
            == ("/red/" in line["path"])
            == predictor.predict_file(line["path"]).passed
        )
    assert run("predict", out, colours / "val" / "blue" / "0.png").out.endswith("\treject\n")
    assert vitedge.evaluate(out, colours).gate == gate


def test_compressing_sets_the_threshold_anew_and_an_escape_exits_3(gated, colours, run, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    for number in range(4):
        (data / "val" / "red" / f"{number}.png").rename(data / "val" / "blue" / f"red{number}.png")
    done = run("compress", gated[0], "--data", data, "--baseline", "none", "--out", tmp_path)
    original, balanced = vitedge.load_results(tmp_path).variants
    assert done.code == 3 and "misses 4 of 24 defects, over the 10% allowed" in done.said
    assert original.gate.threshold == pytest.approx(gated[1].variants[0].gate.threshold)
    assert balanced.gate.threshold != original.gate.threshold
    assert "fit_head" in load_model(tmp_path).card.steps[-1]
