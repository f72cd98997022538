"""Whether a model keeps to the user's budget, and whether its scoring images prove that."""

import math
from collections.abc import Iterator

from scipy.optimize import brentq

from vitedge.measure.results import Budget, Variant, typical_ms
from vitedge.outputs.class_metrics import drop_interval, rate_bound
from vitedge.outputs.figures import ClassFigures, Rate
from vitedge.outputs.metrics import METRICS
from vitedge.support.constraints import Constraints

# Absorbs the float error in a drop that is exactly the budget.
TOLERANCE = 1e-9
MAX_IMAGES_TO_PROVE = 10**8
LIMITS = "max_drop", "max_class_drop", "max_escape", "max_false_rejects", "max_latency"
Limits = Constraints | Budget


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
    """So that more scoring images would not change it."""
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


def worst_ms(variant: Variant) -> float | None:
    """What `max_latency` bounds."""
    return variant.cascade.worst_ms if variant.cascade else typical_ms(variant)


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
    if limits.max_class_drop is not None:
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
