import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats.proportion import proportion_confint

from vitedge.measure.budget import check_budget
from vitedge.measure.latency import summarise, throughput
from vitedge.measure.recommendation import recommend
from vitedge.measure.results import Variant
from vitedge.measure.verdict import verdict
from vitedge.outputs.class_metrics import class_figures, paired_drop, top_k
from vitedge.outputs.figures import Scores
from vitedge.support.constraints import Constraints


def variant(name, milliseconds, drop, role="compressed", gmacs=1.0, **others):
    fields = {"bundle": None, "precision": "int8", "parameters": 1, "size_mb": 1, "sha256": ""}
    fields |= {"gmacs": gmacs, "gmacs_exported": gmacs, "accuracy_source": "measured"}
    if drop is not None:
        fields |= {"top1": 80 - drop, "drop": drop, "drop_ci": (drop - 1, drop + 1)}
    latency = summarise([milliseconds])
    return Variant(
        name=name, role=role, latency_ms=latency, speedup=10 / milliseconds, **fields | others
    )


ORIGINAL = variant("original", 10, 0, "reference", speedup_ci=(1, 1))


def sentence(*variants, max_drop=None):
    everything, chosen = [ORIGINAL, *variants], variants[0]
    best = recommend(everything, chosen, Constraints(max_drop))
    return verdict(everything, chosen, check_budget(chosen, Constraints(max_drop)), best)


def scored(lost, gained, images):
    counts = [lost, gained, images - lost - gained]
    was_right, right = (np.repeat(np.array(each, bool), counts) for each in ([1, 0, 1], [0, 1, 1]))
    classes = class_figures((~right).astype(int), np.zeros(images, int), "ab", was_right)
    drop, interval = paired_drop(was_right, right)
    return variant("a", 1, drop, drop_ci=interval, classes=classes)


@given(st.integers(20, 60), st.integers(0, 8))
def test_so_many_images_with_the_same_mistakes_would_prove_the_budget(gained, more_lost):
    def budget(times):
        measured = scored(times * (gained + more_lost), times * gained, times * 1000)
        return check_budget(measured, Constraints(1))

    needed = budget(1).images_to_prove
    assert budget(1).met and not budget(max(needed // 1100, 1)).proved
    assert budget(-(-needed // 1000)).proved


def test_twenty_images_meet_a_budget_and_do_not_prove_it():
    said = sentence(scored(0, 0, 20), max_drop=1)
    # With no answer changed, the interval reaches 196 * sqrt(2) / (images + 2) points.
    assert said.endswith("met but not proved: that would take about 280 scoring images.")
    assert sentence(scored(0, 0, 280), max_drop=1).endswith("The budget is proved.")
    assert "no number of images" in sentence(scored(10, 0, 1000), max_drop=1)
    assert check_budget(scored(20, 0, 1000), Constraints(1)).proved is False
    assert check_budget(scored(0, 0, 20), Constraints()).proved is None


def test_a_time_within_the_noise_of_its_limit_is_not_proved():
    def budget(high):
        return check_budget(variant("a", 5, 0, latency_ci=(4, high)), Constraints(max_latency=5.5))

    assert budget(5.4).proved and budget(6).met and not budget(6).proved


def test_int8_that_takes_12_ms_against_10_is_called_slower():
    said = sentence(variant("int8", 12, 0.1))
    assert said.startswith("Keep the original. int8 runs at 0.83x") and "slower" in said


def test_a_speedup_within_the_noise_wins_nothing():
    noisy = variant("int8", 9, 0.1, speedup_ci=(0.9, 1.3))
    assert sentence(noisy).startswith("Keep the original.") and "the noise" in sentence(noisy)
    ours = variant("balanced", 5, 0.5, speedup_ci=(1.8, 2.2))
    for low, best in ((2.1, "balanced"), (2.21, "cnn")):
        cnn = variant("cnn", 4.5, 0.5, "baseline", speedup_ci=(low, 2.4))
        assert sentence(ours, cnn, max_drop=1).startswith(f"Ship {best}.")


def test_a_model_that_lost_most_of_its_accuracy_is_never_shipped():
    for max_drop in (None, 1, 100):
        assert sentence(variant("ruin", 1, 60), max_drop=max_drop).startswith("Keep the original.")


def test_nothing_is_shipped_if_all_miss_the_budget():
    chosen, limits = variant("int8", 5, 0.1), Constraints(max_latency=2)
    best = recommend([ORIGINAL, chosen], chosen, limits)
    said = verdict([ORIGINAL, chosen], chosen, check_budget(chosen, limits), best)
    assert said.startswith("Ship nothing yet. int8 misses the budget.")


@given(
    figures=st.lists(
        st.tuples(st.floats(1, 30), st.floats(-1, 5), st.floats(0.1, 20)), min_size=1, max_size=5
    ),
    max_drop=st.none() | st.floats(0, 5),
)
def test_a_slower_variant_that_is_no_more_accurate_is_never_recommended(figures, max_drop):
    variants = [variant(str(ms), ms, drop, gmacs=gmacs) for ms, drop, gmacs in figures]
    best = recommend([ORIGINAL, *variants], variants[0], Constraints(max_drop))
    for other in [ORIGINAL, *variants]:
        assert not (other.latency_ms.p50 < best.latency_ms.p50 and other.drop <= best.drop)


def test_a_cnn_that_wins_is_recommended():
    said = sentence(variant("balanced", 5, 0.5), variant("cnn", 1, 0.8, "baseline"), max_drop=1)
    assert said.startswith("Ship cnn. It runs at 10.00x") and "balanced, which is in" in said


def test_no_win_is_claimed_over_a_collapsed_baseline():
    collapsed = variant("cnn-int8", 1, 30, "baseline", collapsed=True)
    said = sentence(variant("balanced", 5, 0.5), collapsed, variant("cnn", 2, 4, "baseline"))
    assert "baseline, cnn, runs at 5.00x with a drop of 4.00 points" in said


def test_a_published_figure_never_enters_the_verdict():
    cnn = variant("cnn", 1, None, "baseline", accuracy_source="published", published_top1=99)
    said = sentence(variant("balanced", 5, 0.5), cnn, max_drop=1)
    assert "cnn" not in said and "No baseline's accuracy could be measured" in said


def test_a_drop_of_exactly_the_budget_meets_it():
    assert check_budget(variant("a", 1, 0.1 + 0.2), Constraints(0.3)).met
    assert not check_budget(variant("a", 1, 0.31), Constraints(0.3)).met


def test_40_ms_at_batch_8_is_200_images_a_second():
    assert throughput(summarise([40] * 9 + [400]), 8) == 200


@given(ranks=st.lists(st.integers(0, 7), min_size=1, max_size=200))
def test_accuracy_and_its_interval_match_statsmodels(ranks):
    measured = Scores(**top_k(np.tile(np.arange(5), (len(ranks), 1)), np.array(ranks)))
    expected = proportion_confint(ranks.count(0), len(ranks), method="wilson")
    assert measured.top1 == pytest.approx(100 * ranks.count(0) / len(ranks))
    assert measured.top5 == pytest.approx(100 * sum(rank < 5 for rank in ranks) / len(ranks))
    assert measured.top1_ci == pytest.approx(100 * np.array(expected), abs=1e-6)


@pytest.mark.parametrize(("count", "lost", "gained"), [(1500, 0.02, 0.01), (200, 0.1, 0.02)])
def test_the_paired_interval_holds_the_true_drop_95_times_in_100(count, lost, gained):
    random = np.random.default_rng(0)
    held = 0
    for _ in range(2000):
        kinds = random.choice(4, count, p=[lost, gained, 0.2, 0.8 - lost - gained])
        drop, (low, high) = paired_drop(np.isin(kinds, [0, 3]), np.isin(kinds, [1, 3]))
        assert drop == pytest.approx(100 * ((kinds == 0).mean() - (kinds == 1).mean()))
        held += low <= 100 * (lost - gained) <= high
    assert 0.935 < held / 2000 < 0.97
