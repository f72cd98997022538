import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import judged
from statsmodels.stats.proportion import proportion_confint

from vitedge.measure.recommendation import check_budget, confirm, pick, pick_recipe
from vitedge.measure.results import Variant
from vitedge.measure.timing import summarise, throughput
from vitedge.support.constraints import Constraints
from vitedge.tasks.figures import Outcomes, Scores, class_figures, paired_drop, top_k
from vitedge.tasks.metrics import BALANCED, TOP_1


def variant(name, milliseconds, drop, role="compressed", gmacs=1.0, **others):
    fields = {"bundle": None, "precision": "int8", "parameters": 1, "size_mb": 1, "sha256": ""}
    fields |= {"gmacs": gmacs, "gmacs_exported": gmacs, "accuracy_source": "measured"}
    if drop is not None:
        fields |= {"top1": 80 - drop, "drop": drop, "drop_ci": (drop - 0.1, drop + 0.1)}
        fields |= {"images": 5000}
    latency = summarise([milliseconds])
    return Variant(
        name=name, role=role, latency_ms=latency, speedup=10 / milliseconds, **fields | others
    )


ORIGINAL = variant("original", 10, 0, "reference", speedup_ci=(1, 1))


def sentence(*variants, max_drop=None):
    return judged([ORIGINAL, *variants], Constraints(max_drop)).verdict


def scored(lost, gained, images, name="a", milliseconds=1, role="compressed"):
    counts = [lost, gained, images - lost - gained]
    was_right, right = (np.repeat(np.array(each, bool), counts) for each in ([1, 0, 1], [0, 1, 1]))
    truth = np.arange(images) % 2
    classes = class_figures(truth ^ ~right, truth, "ab", was_right)
    drop, interval = paired_drop(was_right, right)
    figures = {"drop_ci": interval, "classes": classes, "images": images}
    return variant(name, milliseconds, drop, role, **figures)


@functools.cache
def row(lost, gained, images, at):
    """Each is faster than the one before."""
    return scored(lost, gained, images, str(at), 9 - at / 4, "baseline" if at else "compressed")


def recommended_drops(true_drops, budget, noise, validation_images, draws=400):
    """Each row also wins and loses `noise` points of answers by chance. 0 is the original."""
    random, limits, found = np.random.default_rng(0), Constraints(budget), []

    def measured(at, images):
        lost, gained = noise + true_drops[at], noise
        counts = random.multinomial(images, np.array([lost, gained, 100 - lost - gained]) / 100)
        return row(*counts[:2].tolist(), images, at)

    for _ in range(draws):
        rows = [ORIGINAL, *(measured(at, validation_images) for at in range(len(true_drops)))]
        choice = pick(rows, rows[1], limits)
        picked = ORIGINAL if choice.picked == "original" else measured(int(choice.picked), 100)
        _, best = confirm(picked, ORIGINAL, choice, limits)
        found.append(None if best is ORIGINAL else true_drops[int(best.name)])
    return found


@pytest.mark.slow
@pytest.mark.parametrize("validation_images", [100, 300])
@pytest.mark.parametrize(("budget", "noise"), [(1, 1), (3, 2)])
def test_of_thirty_noisy_rows_none_that_is_far_past_the_budget_is_recommended(
    budget, noise, validation_images
):
    bad, setting = budget + 3, (budget, noise, validation_images)
    assert recommended_drops([bad] * 30, *setting).count(bad) <= 0.05 * 400
    found = recommended_drops([0, *[bad] * 29], *setting)  # the run's own is sound, and slowest
    assert found.count(bad) <= 0.05 * 400 and found.count(0) > 0.5 * 400
    # To find one sound baseline among the rest takes more validation images.
    found = recommended_drops([*[bad] * 15, 0, *[bad] * 14], *setting)
    assert found.count(bad) <= 0.05 * 400 and (
        found.count(0) > 0.5 * 400 or validation_images < 300
    )


def test_a_pick_that_fails_on_the_scoring_images_gives_way_to_no_other():
    ours = scored(0, 0, 1000, "ours", 5)
    validation = [ORIGINAL, ours, scored(0, 0, 1000, "cnn", 1, "baseline")]
    results = judged(
        [ORIGINAL, ours, scored(100, 0, 1000, "cnn", 1, "baseline")], Constraints(1), validation
    )
    assert (results.decision, results.recommended) == ("ship-nothing", "original")
    assert results.verdict.startswith("Ship nothing yet. cnn misses the budget. It was picked")


def test_the_scoring_images_never_promote_a_model():
    ours, lucky = scored(0, 0, 1000, "ours", 5), scored(0, 9, 1000, "cnn", 1, "baseline")
    validation = [ORIGINAL, ours, scored(50, 0, 1000, "cnn", 1, "baseline")]
    assert judged([ORIGINAL, ours, lucky], Constraints(1), validation).recommended == "ours"
    rows = [
        scored(30, 0, 1000, "fast", 1),
        scored(2, 0, 1000, "mild", 4),
        scored(0, 0, 1000, "slow", 8),
    ]
    assert [pick_recipe(rows, Constraints(x)).name for x in (5, 1, 0)] == ["fast", "mild", "slow"]


@pytest.mark.parametrize(
    ("lost", "images", "max_drop", "opening", "recommended"),
    [
        (0, 280, 1, "Ship a, your compressed model.", "a"),
        (
            0,
            100,
            1,
            "100 test images are too few to tell whether your compressed model (a) keeps to the "
            "budget.",
            "a",
        ),
        (0, 20, 1, "20 test images are too few to tell", "original"),
        (1, 20, 1, "Keep the original: 20 test images are too few to tell", "original"),
        (
            30,
            1000,
            1,
            "Keep the original. Your compressed model (a) misses the budget.",
            "original",
        ),
        (5, 1000, None, "Ship a, your compressed model.", "a"),
        (
            22,
            1000,
            None,
            "1,000 test images are too few to tell whether your compressed model (a) loses more "
            "than 2",
            "a",
        ),
        (
            40,
            1000,
            None,
            "Keep the original. Your compressed model (a) clearly loses over 2 points.",
            "original",
        ),
    ],
)
def test_it_says_ship_only_where_the_images_show_it(lost, images, max_drop, opening, recommended):
    results = judged([ORIGINAL, scored(lost, 0, images)], Constraints(max_drop))
    assert results.verdict.startswith(opening) and results.recommended == recommended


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
    assert said.endswith("it would take about 280 to prove it.")
    assert sentence(scored(0, 0, 280), max_drop=1).endswith("The budget is proved.")
    assert "nothing to spare" in sentence(scored(10, 0, 1000), max_drop=1)
    assert check_budget(scored(20, 0, 1000), Constraints(1)).proved is False
    assert check_budget(scored(0, 0, 20), Constraints()).proved is None


def test_a_time_within_the_noise_of_its_limit_is_not_proved():
    def budget(high):
        return check_budget(variant("a", 5, 0, latency_ci=(4, high)), Constraints(max_latency=5.5))

    assert budget(5.4).proved and budget(6).met and not budget(6).proved


def test_int8_that_takes_12_ms_against_10_is_called_slower():
    said = sentence(variant("int8", 12, 0.1))
    assert (
        said.startswith("Keep the original. int8, which is in bundle/, runs at 0.83x")
        and "slower" in said
    )


def test_a_speedup_within_the_noise_wins_nothing():
    noisy = variant("int8", 9, 0.1, speedup_ci=(0.9, 1.3))
    assert sentence(noisy).startswith("Keep the original.") and "the noise" in sentence(noisy)
    ours = variant("balanced", 5, 0.5, speedup_ci=(1.8, 2.2))
    for low, best in ((2.1, "balanced"), (2.21, "cnn")):
        cnn = variant("cnn", 4.5, 0.5, "baseline", speedup_ci=(low, 2.4))
        assert sentence(ours, cnn, max_drop=1).startswith(f"Ship {best}")


def test_a_model_that_lost_most_of_its_accuracy_is_never_shipped():
    for max_drop in (None, 1, 100):
        assert sentence(variant("ruin", 1, 60), max_drop=max_drop).startswith("Keep the original.")


def test_nothing_is_shipped_if_all_miss_the_budget():
    chosen, limits = variant("int8", 5, 0.1), Constraints(max_latency=2)
    said = judged([ORIGINAL, chosen], limits).verdict
    assert said.startswith("Ship nothing yet. Your compressed model (int8) misses the budget.")


@given(
    figures=st.lists(
        st.tuples(st.floats(1, 30), st.floats(-1, 5), st.floats(0.1, 20)), min_size=1, max_size=5
    ),
    max_drop=st.none() | st.floats(0, 5),
)
def test_a_slower_variant_that_is_no_more_accurate_is_never_picked(figures, max_drop):
    variants = [
        variant(str(at), ms, drop, gmacs=gmacs) for at, (ms, drop, gmacs) in enumerate(figures)
    ]
    results = judged([ORIGINAL, *variants], Constraints(max_drop))
    best = results.picked
    for other in [ORIGINAL, *variants]:
        is_better = other.latency_ms.p50 < best.latency_ms.p50 and other.drop <= best.drop
        assert not is_better or other.drop > (2 if max_drop is None else max_drop)


def test_a_cnn_that_wins_is_recommended():
    said = sentence(variant("balanced", 5, 0.5), variant("cnn", 1, 0.8, "baseline"), max_drop=1)
    assert said.startswith("Ship cnn, a small CNN that served as a baseline. It runs at 10.00x")
    assert "balanced, which is in" in said


def test_no_win_is_claimed_over_a_collapsed_baseline():
    collapsed = variant("cnn-int8", 1, 30, "baseline", collapsed=True)
    said = sentence(variant("balanced", 5, 0.5), collapsed, variant("cnn", 2, 4, "baseline"))
    assert "baselines, cnn runs at 5.00x and loses 4.00 points" in said


def test_a_published_figure_never_enters_the_verdict():
    cnn = variant("cnn", 1, None, "baseline", accuracy_source="published", published_top1=99)
    said = sentence(variant("balanced", 5, 0.5), cnn, max_drop=1)
    assert "cnn" not in said and "No small CNN could be scored" in said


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


def test_an_interval_over_groups_holds_where_one_over_images_would_not():
    """The six photos of a part are lost or gained together."""
    random, groups, held = np.random.default_rng(0), np.arange(360) // 6, np.zeros(2)
    for _ in range(400):
        kinds = random.choice(3, 60, p=[0.1, 0.05, 0.85])[groups]
        for at, given_groups in enumerate([groups, None]):
            _, (low, high) = paired_drop(kinds != 1, kinds != 0, given_groups)
            held[at] += low <= 5 <= high
    assert held[0] / 400 > 0.93 and held[1] / 400 < 0.7


@pytest.mark.parametrize("metric", [TOP_1, BALANCED])
def test_more_photos_of_the_same_parts_narrow_no_interval(metric):
    def interval(photos):
        parts = np.arange(40).repeat(photos)
        return metric.interval(Outcomes(parts % 2, parts % 2 ^ (parts < 5), parts, groups=parts))

    assert interval(6) == pytest.approx(interval(1))
