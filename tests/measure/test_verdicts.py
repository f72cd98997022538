import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats.proportion import proportion_confint

from vitedge.measure.latency import summarise, throughput
from vitedge.measure.results import Variant
from vitedge.measure.verdict import check_budget, images_to_prove, recommend, verdict
from vitedge.outputs.class_metrics import accuracy, paired_drop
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


ORIGINAL = variant("original", 10, 0, "reference")


def sentence(*variants, max_drop=None):
    everything, chosen = [ORIGINAL, *variants], variants[0]
    best = recommend(everything, chosen, Constraints(max_drop))
    return verdict(everything, chosen, check_budget(chosen, Constraints(max_drop)), best)


@given(st.integers(20, 60), st.integers(0, 8))
def test_so_many_images_with_the_same_mistakes_would_prove_the_budget(gained, more_lost):
    def measured(times):
        counts = np.array([gained + more_lost, gained, 1000 - 2 * gained - more_lost]) * times
        return paired_drop(*(np.repeat(np.array(r, bool), counts) for r in ([1, 0, 1], [0, 1, 1])))

    drop, interval = measured(1)
    needed = images_to_prove(variant("a", 1, drop, drop_ci=interval), 1000, max_drop=1)
    assert measured(-(-needed // 1000))[1][1] <= 1 < measured(max(needed // 1100, 1))[1][1]


def test_no_number_of_images_proves_a_budget_that_is_used_up():
    assert images_to_prove(variant("a", 1, 1.0), 1000, max_drop=1) is None


def test_int8_that_takes_12_ms_against_10_is_called_slower():
    said = sentence(variant("int8", 12, 0.1))
    assert "0.83x" in said and "slower" in said and said.endswith("keep the original.")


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
    assert "; use cnn," in said


def test_no_win_is_claimed_over_a_collapsed_baseline():
    collapsed = variant("cnn-int8", 1, 30, "baseline", collapsed=True)
    said = sentence(variant("balanced", 5, 0.5), collapsed, variant("cnn", 2, 4, "baseline"))
    assert "baseline, cnn, is 2.5x faster but 3.50 points less accurate" in said


def test_a_published_figure_never_enters_the_verdict():
    cnn = variant("cnn", 1, None, "baseline", accuracy_source="published", published_top1=99)
    said = sentence(variant("balanced", 5, 0.5), cnn, max_drop=1)
    assert "cnn" not in said and "no baseline's accuracy could be measured" in said


def test_a_drop_of_exactly_the_budget_meets_it():
    assert check_budget(variant("a", 1, 0.1 + 0.2), Constraints(0.3)).met
    assert not check_budget(variant("a", 1, 0.31), Constraints(0.3)).met


def test_40_ms_at_batch_8_is_200_images_a_second():
    assert throughput(summarise([40] * 9 + [400]), 8) == 200


@given(ranks=st.lists(st.integers(0, 7), min_size=1, max_size=200))
def test_accuracy_and_its_interval_match_statsmodels(ranks):
    measured = accuracy(np.tile(np.arange(5), (len(ranks), 1)), ranks)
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
