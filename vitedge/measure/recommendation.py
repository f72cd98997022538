"""Whether a model keeps to the user's budget, and which one to ship.

That is picked on validation images, and test images only confirm it. Only measured figures are
used, and no difference in speed that is within the noise.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from scipy.optimize import brentq
from scipy.special import ndtri

from vitedge.measure.results import Budget, Choice, Decision, Variant, typical_ms, worst_ms
from vitedge.measure.timing import differ
from vitedge.support.constraints import Constraints
from vitedge.tasks.figures import (
    CONFIDENCE,
    NORMAL_QUANTILE,
    ClassFigures,
    Rate,
    commonest_share,
    drop_interval,
    finds_one_class,
    is_near_chance,
    rate_bound,
)
from vitedge.tasks.metrics import METRICS, TOP_1

# Absorbs the float error in a drop that is exactly the budget.
TOLERANCE = 1e-9
MAX_IMAGES_TO_PROVE = 10**8
LIMITS = "max_drop", "max_class_drop", "max_escape", "max_false_rejects", "max_latency"
Limits = Constraints | Budget
# The points that may be lost where the user has set no limit on that.
USUAL_DROP = 2.0
# Few images can prove a budget. But none is recommended unless they rule out so many points more.
FAR_PAST = 3.0
# An accuracy whose interval is wider says too little to ship by.
WIDEST_INTERVAL = 20.0


@dataclass(frozen=True)
class Obstacle:
    """`why` ends a sentence about a model. Unless it `spoils_budget`, one that is met stays met."""

    why: str
    spoils_budget: bool = True

    def __str__(self) -> str:
        return self.why


def check_budget(variant: Variant, limits: Limits) -> Budget:
    given = {name: getattr(limits, name) for name in LIMITS}
    if all(limit is None for limit in given.values()):
        return Budget()
    met = meets(variant, limits)
    proved = met and accuracy_is_proved(variant, limits) and latency_is_proved(variant, limits)
    needed = _images_to_prove(variant, limits) if met and not proved else None
    return Budget(**given, met=met, proved=proved, images_to_prove=needed)


def meets(variant: Variant, limits: Limits) -> bool:
    worst = worst_class(variant)
    return (
        is_within(variant.drop, limits.max_drop)
        and is_within(worst.drop if worst else 0, limits.max_class_drop)
        and all(is_within(x.rate if x else None, limit) for x, limit in _rates(variant, limits))
        and is_within(worst_ms(variant), limits.max_latency)
    )


def clearly_misses(variant: Variant, limits: Limits) -> bool:
    """So that more test images would not change it."""
    by_class = (each.drop_ci[0] for each in variant.classes if each.drop_ci)
    return not (
        is_within(variant.drop_ci[0] if variant.drop_ci else 0, limits.max_drop)
        and is_within(max(by_class, default=0), limits.max_class_drop)
        and all(is_within(_least(x) if x else None, limit) for x, limit in _rates(variant, limits))
        and is_within(worst_ms(variant), limits.max_latency)
    )


def latency_is_proved(variant: Variant, limits: Limits) -> bool:
    return is_within(variant.latency_ci[1] if variant.latency_ci else None, limits.max_latency)


def is_within(value: float | None, limit: float | None) -> bool:
    return limit is None or (value is not None and value <= limit + TOLERANCE)


def worst_class(variant: Variant) -> ClassFigures | None:
    compared = [each for each in variant.classes if each.drop is not None]
    return max(compared, key=lambda each: each.drop or 0, default=None)


def accuracy_is_proved(variant: Variant, limits: Limits) -> bool:
    return max(_excesses(variant, limits, 1), default=0) <= TOLERANCE


def _images_to_prove(variant: Variant, limits: Limits) -> int | None:
    """If the same shares of them were lost and gained. None if no number would do, or is needed."""
    images = variant.images or sum(each.images for each in variant.classes)

    def excess(log_times: float) -> float:
        return max(_excesses(variant, limits, math.exp(log_times)))

    if accuracy_is_proved(variant, limits) or not images:
        return None
    if excess(most := math.log(MAX_IMAGES_TO_PROVE / images)) >= 0:
        return None
    needed = math.ceil(images * math.exp(brentq(excess, 0, most)))
    step = 10 ** max(len(str(needed)) - 2, 0)
    return int(math.ceil(needed / step) * step)


def _excesses(variant: Variant, limits: Limits, times: float) -> Iterator[float]:
    """How far each interval would reach past its limit, with so many `times` the images."""
    compared = [each for each in variant.classes if each.drop is not None]
    counts = [
        (c.lost or 0, c.gained or 0, c.images, c.effective_images or c.images) for c in compared
    ]
    counts_right = variant.metric in METRICS and METRICS[variant.metric].counts_right
    if limits.max_drop is not None and not counts_right and variant.drop_ci:
        margin = variant.drop_ci[1] - (drop := variant.drop or 0)
        yield drop + margin / math.sqrt(times) - limits.max_drop
    elif limits.max_drop is not None and counts:
        lost, gained, images, _ = (sum(column) for column in zip(*counts, strict=True))
        effective = variant.effective_images or images
        yield drop_interval(lost, gained, images, times * effective)[1] - limits.max_drop
    if limits.max_class_drop is not None and any(each.iou is not None for each in compared):
        for drop, (_, high) in ((each.drop or 0, each.drop_ci or (0, 0)) for each in compared):
            yield drop + (high - drop) / math.sqrt(times) - limits.max_class_drop
    elif limits.max_class_drop is not None:
        for lost, gained, images, effective in set(counts):
            yield drop_interval(lost, gained, images, times * effective)[1] - limits.max_class_drop
    for rate, limit in _rates(variant, limits):
        if rate and limit is not None:
            effective = times * (rate.effective_images or rate.total)
            yield rate_bound((rate.rate or 0) * effective, effective) - limit


def _rates(variant: Variant, limits: Limits) -> list[tuple[Rate | None, float | None]]:
    """The two errors of a pass/reject decision, each with its limit."""
    gate = variant.gate
    return [
        (gate.escapes if gate else None, limits.max_escape),
        (gate.false_rejects if gate else None, limits.max_false_rejects),
    ]


def _least(rate: Rate) -> float:
    effective = rate.effective_images or rate.total
    return 1 - rate_bound((1 - (rate.rate or 0)) * effective, effective)


def with_usual_drop(limits: Limits) -> Constraints:
    """Under a latency budget, the user has accepted whatever that costs."""
    given = Constraints(**{name: getattr(limits, name) for name in LIMITS})
    is_open = given.max_drop is None and given.max_latency is None
    return replace(given, max_drop=USUAL_DROP) if is_open else given


def pick(rows: Sequence[Variant], own: Variant, limits: Limits) -> Choice:
    """Among `rows` of validation figures, the first of which is the original's.

    The best of many owes much to luck. So another row displaces the run's `own` model only if its
    bound holds with Bonferroni's correction for their number, or if that model fails.
    """
    original, others, wanted = rows[0], rows[1:], with_usual_drop(limits)
    if limits.max_drop is None and wanted.max_drop:
        wanted = replace(wanted, max_drop=min(max(own.drop or 0, 0), wanted.max_drop))
    within = [each for each in others if not obstacle(each, wanted)]
    if wanted.max_drop is None:
        better = [
            x for x in within if _bound(x, len(others)) < (own.drop or 0) or own not in within
        ]
        field = [*better, *(x for x in (own, original) if not obstacle(x, wanted))]
        best = min(field, key=_most_accurate, default=own)
        return Choice(picked=best.name, rows=len(others), images=own.images or 0)
    safe = [each for each in within if _holds_among(each, wanted, len(others))]
    # It was made for this budget, so a miss within the noise is left to the test images.
    has_chance = not obstacle(
        own, replace(wanted, max_drop=min(wanted.max_drop + _error(own), 100))
    )
    field = [*safe, *[own] * has_chance] or [min(within, key=_most_accurate, default=own)]
    best = against_original(_fastest(field, own), original, limits)
    is_sure = best in within and _rules_out_far_past(best, wanted, len(others))
    return Choice(picked=best.name, rows=len(others), images=own.images or 0, is_sure=is_sure)


def pick_recipe(rows: Sequence[Variant], limits: Limits) -> Variant:
    """For `bundle/`: the fastest within the budget, or else the most accurate."""
    wanted = with_usual_drop(limits)
    within = [each for each in rows if not obstacle(each, wanted)]
    safe = [each for each in within if _holds_among(each, wanted, len(rows))]
    return min(safe, key=_ms) if safe else min(within or rows, key=_most_accurate)


def best_baseline(rows: Sequence[Variant], limits: Limits) -> Variant | None:
    """The fastest within the budget, or else the most accurate."""
    baselines = [each for each in rows if each.role == "baseline" and each.accuracy is not None]
    within = [each for each in baselines if not obstacle(each, with_usual_drop(limits))]
    return min(within, key=_ms) if within else min(baselines, key=_most_accurate, default=None)


def against_original(model: Variant, original: Variant, limits: Limits) -> Variant:
    """The original stays unless the model is faster beyond the noise, or it is too slow itself."""
    if not model.latency_ms or not is_within(_ms(original), limits.max_latency):
        return model
    is_faster = _ms(model) < _ms(original) and differ(model.speedup_ci, original.speedup_ci)
    fails = original.gate is not None and not meets(original, limits)
    wants_speed = limits.max_latency is None or limits.max_drop is not None
    return model if fails or (is_faster and wants_speed) else original


def confirm(
    picked: Variant, original: Variant, choice: Choice, limits: Limits
) -> tuple[Decision, Variant]:
    """What the test images say of the pick, and the model to recommend. It is never a third."""
    wanted = with_usual_drop(limits)
    if obstacle(picked, limits):
        can_keep = picked.role == "compressed" and not (picked.gate or obstacle(original, limits))
        return "keep-original" if can_keep else "ship-nothing", original
    if picked is original and choice.rows and not picked.gate:
        return "keep-original", original
    if check_budget(picked, wanted).proved and not _is_unmeasurable(picked):
        return "keep-original" if picked is original and choice.rows else "ship", picked
    is_safe = _rules_out_far_past(picked, wanted, 1) or (choice.is_sure and meets(picked, wanted))
    return "unproved", picked if is_safe else original


def obstacle(variant: Variant, limits: Limits) -> Obstacle | None:
    """Why it must not be shipped."""
    if has_lost_most(variant):
        return Obstacle("lost most of its accuracy")
    if not meets(variant, limits):
        return Obstacle("misses the budget")
    if clearly_misses(variant, with_usual_drop(limits)):
        return Obstacle(f"clearly loses over {USUAL_DROP:g} points")
    if _has_learned_nothing(variant):
        return Obstacle("is no better than always giving the commonest class")
    if variant.anomaly and is_near_chance(variant.accuracy or 0, 2):
        return Obstacle("hardly tells defects from good parts")
    if finds_one_class(variant.classes):
        return Obstacle("finds hardly more than one class")
    if variant.too_many_unknown:
        return Obstacle("rejects far more images as unknown than it was set to")
    if variant.gate and limits.max_escape is None and (variant.gate.escapes.rate or 0) > 0.5:
        return Obstacle("misses most of the defects", spoils_budget=False)
    return None


def _holds_among(variant: Variant, limits: Limits, rows: int) -> bool:
    """Even a row that changes no answer has a bound, which only more images would lower.

    So much is forgiven, or few validation images could never pick anything.
    """
    images = variant.effective_images or variant.images
    unchanged = drop_interval(0, 0, 1, images)[1] / NORMAL_QUANTILE if images else 0
    unchanged *= METRICS.get(variant.metric, TOP_1).unseen or 1
    forgiven = min(_quantile(rows) * unchanged, FAR_PAST)
    return is_within(_bound(variant, rows) - forgiven, limits.max_drop)


def _rules_out_far_past(variant: Variant, limits: Limits, rows: int) -> bool:
    return limits.max_drop is None or _bound(variant, rows) <= limits.max_drop + FAR_PAST


def _bound(variant: Variant, rows: int) -> float:
    """On the drop. It is the upper end of 95% intervals that hold for so many `rows` at once."""
    return (variant.drop or 0) + _quantile(rows) * _error(variant)


def _quantile(rows: int) -> float:
    return -float(ndtri((1 - CONFIDENCE) / 2 / rows))


def _error(variant: Variant) -> float:
    """The standard error of its drop."""
    return (variant.drop_ci[1] - (variant.drop or 0)) / NORMAL_QUANTILE if variant.drop_ci else 0


def _fastest(field: Sequence[Variant], own: Variant) -> Variant:
    """Where nothing was timed, no other model can be called better."""
    fastest = min(field, key=_ms)
    is_as_fast = not own.latency_ms or not differ(own.speedup_ci, fastest.speedup_ci)
    return own if own in field and is_as_fast else fastest


def _most_accurate(variant: Variant) -> tuple[float, float]:
    return round(variant.drop or 0, 6), _ms(variant)


def _is_unmeasurable(variant: Variant) -> bool:
    """The test images are of one class, or say little even of its accuracy."""
    low, high = variant.accuracy_ci or (0, 0)
    return (len(variant.classes) == 1 and variant.top1 is not None) or high - low > WIDEST_INTERVAL


def has_lost_most(variant: Variant) -> bool:
    """Half of all that the original had, or of what it clearly had over guessing."""
    if variant.accuracy is None or not variant.drop or not variant.drop_ci or variant.drop < 0:
        return False
    before, classes = variant.accuracy + variant.drop, len(variant.classes)
    over_guessing = before - 100 / classes if classes > 1 else before
    return 2 * variant.drop > before or (
        variant.drop_ci[0] > 0 and 2 * variant.drop > over_guessing
    )


def _has_learned_nothing(variant: Variant) -> bool:
    """Where defects are rare, a useful model may score below the commonest class's share."""
    if variant.top1 is None or len(variant.classes) < 2:
        return False
    recall = fmean(each.recall for each in variant.classes)
    is_no_better = is_within(variant.top1, commonest_share(variant.classes))
    return is_no_better and is_near_chance(recall, len(variant.classes))


def _ms(variant: Variant) -> float:
    """Where nothing was timed, its work stands in."""
    return typical_ms(variant) or variant.gmacs_exported or 0
