import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit, softmax
from scipy.stats import norm
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint

from vitedge.pipeline.last_step import defects_needed, forcing_defects, pick_threshold
from vitedge.runtime.decoding import Gate, OneClass, log_odds
from vitedge.support.constraints import Constraints
from vitedge.tasks.figures import calibration_error, class_figures, gate_figures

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
    answers = {"best": np.zeros((20, 1)), "score": np.repeat([1.0, 0.6], 10)}
    assert calibration_error(answers, [0] * 8 + [1] * 2 + [0] * 7 + [1] * 3) == pytest.approx(15)


def test_missed_defects_and_false_rejects_have_one_sided_bounds():
    truth, passed = [0] * 100 + [1] * 299, np.arange(399) < 97
    answers = {"passed": passed, "goodness": passed * 1.0, "may_pass": passed}
    found = gate_figures(answers, np.array(truth), Gate("good", 0, 0.01, 0), None)
    assert (found.escapes.count, found.escapes.total, found.false_rejects.rate) == (0, 299, 0.03)
    assert found.escapes.upper_bound == pytest.approx(1 - 0.05 ** (1 / 299))
    assert found.false_rejects.upper_bound == pytest.approx(
        proportion_confint(3, 100, 0.1, "beta")[1]
    )
    assert defects_needed(0.01) == 299
    by_part = gate_figures(
        answers, np.array(truth), Gate("good", 0, 0.01, 0), (np.arange(399) + 4) // 13
    )
    assert by_part.escapes.upper_bound == pytest.approx(1 - 0.05 ** (1 / 23))


@given(st.lists(st.tuples(st.integers(-5, 5), st.booleans()), min_size=2, max_size=30))
def test_the_curve_of_the_two_errors_is_that_of_scikit_learn(images):
    odds, is_good = map(np.array, zip(*images, (0, True), (0, False), strict=True))
    answers = {"passed": odds > 0, "goodness": odds, "may_pass": np.ones_like(is_good)}
    curve = gate_figures(answers, 1 - is_good, Gate("good", 0, 0.1, 0), None).curve
    escapes, passing, _ = metrics.roc_curve(is_good, odds, drop_intermediate=False)
    counts = (escapes * (~is_good).sum()).round(), ((1 - passing) * is_good.sum()).round()
    assert dict(curve) == dict(zip(*counts, strict=True))


def test_a_part_that_is_labelled_defective_never_passes():
    gate = vars(Gate("good", 0, 0.5, threshold=-5)) | {"blank": {}}
    decoder = OneClass("a model", {"outputs": ["logits"], "labels": list("abc"), "gate": gate})
    good, defective = ({"logits": np.float32(x)} for x in ([1, 0.9, 0.9], [1, 1.1, -9]))
    assert decoder.predict("", good).passed and decoder.predict("", defective).passed is False


def picked(odds, is_good, max_escape, max_false_rejects=1):
    limits = Constraints(max_escape=max_escape, max_false_rejects=max_false_rejects)
    return pick_threshold(odds, np.ones_like(is_good), is_good, limits)


def test_one_misfiled_image_gives_way_where_the_limit_allows_and_else_is_found():
    is_good = np.arange(80) < 40
    odds = np.random.default_rng(0).normal(np.where(is_good, 5, -5))
    odds[-1] = 9
    assert abs(picked(odds, is_good, 0.05, 0.05)) < 2 and picked(odds, is_good, 0.01, 0.05) > 9
    limits = Constraints(max_false_rejects=0.05)
    assert forcing_defects(odds, np.ones_like(is_good), is_good, limits).tolist() == [79]


def test_log_odds_are_those_of_the_softmax_and_do_not_saturate():
    logits = np.random.default_rng(0).normal(size=(5, 4))
    np.testing.assert_allclose(log_odds(logits, 2), logit(softmax(logits, 1)[:, 2]))
    assert log_odds(np.float32([90, -10]), 0) == 100


def test_the_threshold_holds_new_defects_to_the_rate_in_19_of_20_draws():
    random, is_good = np.random.default_rng(0), np.arange(2200) < 2000
    thresholds = [picked(random.normal(2 * is_good), is_good, 0.05) for _ in range(400)]
    escapes = norm.sf(thresholds)
    assert np.mean(escapes > 0.05) <= 0.06 and np.median(escapes) > 0.02


@given(
    good=st.lists(st.integers(-9, 9), min_size=1, max_size=9),
    defects=st.lists(st.integers(-9, 9), min_size=1, max_size=9),
)
def test_with_few_defects_it_rejects_them_all_and_no_good_part_needlessly(good, defects):
    odds = np.array(good + defects, float)
    threshold = picked(odds, np.arange(len(odds)) < len(good), 0.01)
    assert threshold > max(defects)
    assert all((each > threshold) == (each > max(defects)) for each in good)
