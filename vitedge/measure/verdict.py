"""Which model to ship, and the sentence that says so. Only measured figures are used."""

import math
from collections.abc import Sequence
from dataclasses import replace

from vitedge.measure.results import Budget, Variant, typical_ms
from vitedge.outputs.figures import ClassFigures, Interval
from vitedge.support.constraints import Constraints

# Absorbs the float error in a drop that is exactly the budget.
TOLERANCE = 1e-9


def check_budget(chosen: Variant, constraints: Constraints) -> Budget:
    if constraints == Constraints():
        return Budget()
    limits = {key: getattr(constraints, key) for key in Budget.model_fields if key != "met"}
    return Budget(**limits, met=meets(chosen, constraints))


def images_to_prove(variant: Variant, images: int, max_drop: float) -> int | None:
    """About how many scoring images would bring the whole interval of its drop within the budget.

    It is None if the drop itself is not below that. An interval shrinks as the root of the count.
    """
    assert variant.drop is not None and variant.drop_ci is not None
    if (room := max_drop - variant.drop) <= TOLERANCE:
        return None
    return math.ceil(images * ((variant.drop_ci[1] - variant.drop) / room) ** 2)


def choose(compressed: Sequence[Variant], constraints: Constraints) -> Variant:
    """Of several recipes' models, the fastest within the budget, or else the most accurate.

    With no budget it is the first.
    """
    if constraints == Constraints():
        return compressed[0]
    if within := [variant for variant in compressed if meets(variant, constraints)]:
        return min(
            within, key=lambda each: _typical_ms(each) if each.latency_ms else each.gmacs_exported
        )
    return min(compressed, key=lambda each: each.drop or 0)


def recommend(variants: Sequence[Variant], chosen: Variant, constraints: Constraints) -> Variant:
    """The fastest within the budget or, with no `max_drop`, of those as accurate as `chosen`.

    Under `max_latency` alone it is the most accurate. Where nothing was timed, no baseline can be
    called better.
    """
    if not chosen.latency_ms:
        return chosen if meets(chosen, constraints) else variants[0]
    if constraints.max_latency is not None and constraints.max_drop is None:
        within = [variant for variant in comparable(variants) if meets(variant, constraints)]
        return min(
            within, key=lambda each: (round(each.drop or 0, 6), _typical_ms(each)), default=chosen
        )
    # Any model can meet an escape rate by rejecting everything, so false rejects are limited too.
    max_drop, max_rejects = constraints.max_drop, 0.0
    if max_drop is None:
        max_drop, max_rejects = max(chosen.drop or 0, 0), _false_reject_percent(chosen)
    max_rejects = max(max_rejects, _false_reject_percent(variants[0]) + max_drop)
    within = [
        variant
        for variant in comparable(variants)
        if meets(variant, replace(constraints, max_drop=max_drop))
        and (variant is chosen or _is_within(_false_reject_percent(variant), max_rejects))
    ]
    return min(within, key=_typical_ms, default=variants[0])


def verdict(variants: Sequence[Variant], chosen: Variant, budget: Budget, best: Variant) -> str:
    speed = f"runs at {_describe_speed(chosen)} and " if chosen.latency_ms else ""
    sentence = f"{chosen.name} {speed}{_describe_drop(chosen)}{_describe_budget(chosen, budget)}"
    if not chosen.latency_ms:
        return f"{sentence}; its speed is unknown until it is measured with --device."
    if best.role == "reference":
        if not _is_within(_escape_rate(best), budget.max_escape):
            return f"{sentence}; the original misses too many as well."
        return f"{sentence}; keep the original."
    if best is not chosen:
        figures = f"{_describe_speed(best)} and {_describe_drop(best)}"
        return f"{sentence}; use {best.name}, which runs at {figures}."
    baselines = [variant for variant in variants if variant.role == "baseline"]
    if scored := comparable(baselines):
        most_accurate = min(scored, key=lambda each: each.drop or 0)
        return f"{sentence}; {_describe_baseline(most_accurate, chosen)}."
    return sentence + ("; no baseline's accuracy could be measured." if baselines else ".")


def lone_verdict(variant: Variant, images: int, budget: Budget) -> str:
    """For a run with one model, and so nothing to compare."""
    assert variant.top1_ci is not None
    return (
        f"{variant.name} scores {variant.top1:.2f}% top-1 ({describe_interval(variant.top1_ci)}) "
        f"on {images} images that it was not trained on, in {_typical_ms(variant):.1f} ms"
        f"{_describe_budget(variant, budget)}."
    )


def describe_interval(interval: Interval) -> str:
    return "95% interval {:.2f} to {:.2f}".format(*interval)


def _describe_budget(variant: Variant, budget: Budget) -> str:
    """A clause for each limit that was set, to append to a sentence."""
    text = ""
    if (limit := budget.max_drop) is not None:
        text += f", {_within_or_over(variant.drop, limit)} the {limit:g}-point budget"
    if (limit := budget.max_latency) is not None:
        text += f", {_within_or_over(_worst_ms(variant), limit)} the {limit:g} ms allowed"
    if (limit := budget.max_class_drop) is not None and (worst := _worst_class(variant)):
        drop = worst.drop or 0
        loss = f"'{worst.label}' loses most, {drop:.1f} points" if drop > 0 else "no class loses"
        text += f"; {loss}, {_within_or_over(drop, limit)} the {limit:g} allowed"
    if (limit := budget.max_escape) is not None and variant.gate:
        escapes = variant.gate.escapes
        side = _within_or_over(escapes.rate, limit) if escapes.total else "which says nothing of"
        text += f"; it misses {escapes.count} of {escapes.total} defects, "
        text += f"{side} the {100 * limit:g}% allowed"
        if _is_within(escapes.rate, limit) and escapes.upper_bound > limit:
            text += " but too few to prove it"
    return text


def _within_or_over(value: float | None, limit: float) -> str:
    return "within" if _is_within(value, limit) else "over"


def _describe_baseline(baseline: Variant, chosen: Variant) -> str:
    ratio, gap = (
        _typical_ms(chosen) / _typical_ms(baseline),
        (baseline.drop or 0) - (chosen.drop or 0),
    )
    speed = f"{ratio:.1f}x faster" if ratio >= 1 else f"{1 / ratio:.1f}x slower"
    conjunction = "but" if (ratio >= 1) == (gap > 0) else "and"
    quality = f"{abs(gap):.2f} points {'less' if gap > 0 else 'more'} accurate"
    if abs(gap) < TOLERANCE:
        conjunction, quality = "and", "as accurate"
    return f"the most accurate baseline, {baseline.name}, is {speed} {conjunction} {quality}"


def _describe_speed(variant: Variant) -> str:
    speedup = variant.speedup or 0
    slower = ", which is slower" if round(speedup, 2) < 1 else ""
    mean = f" on the mean, {_worst_ms(variant):.1f} at worst" if variant.cascade else ""
    return f"{speedup:.2f}x the original's speed ({_typical_ms(variant):.1f} ms{mean}{slower})"


def _describe_drop(variant: Variant) -> str:
    assert variant.drop is not None and variant.drop_ci is not None
    low, high = variant.drop_ci
    if variant.drop < 0:
        return f"gains {-variant.drop:.2f} top-1 points ({describe_interval((-high, -low))})"
    return f"loses {variant.drop:.2f} top-1 points ({describe_interval((low, high))})"


def comparable(variants: Sequence[Variant]) -> list[Variant]:
    """Those whose accuracy was measured here, and did not collapse under INT8."""
    measured = (variant for variant in variants if variant.accuracy_source == "measured")
    return [variant for variant in measured if not variant.collapsed]


def meets(variant: Variant, constraints: Constraints | Budget) -> bool:
    worst = _worst_class(variant)
    return (
        _is_within(variant.drop, constraints.max_drop)
        and _is_within(worst.drop if worst else 0, constraints.max_class_drop)
        and _is_within(_escape_rate(variant), constraints.max_escape)
        and _is_within(_worst_ms(variant), constraints.max_latency)
    )


def _is_within(value: float | None, limit: float | None) -> bool:
    return limit is None or (value is not None and value <= limit + TOLERANCE)


def _worst_class(variant: Variant) -> ClassFigures | None:
    compared = [each for each in variant.classes if each.drop is not None]
    return max(compared, key=lambda each: each.drop or 0, default=None)


def _escape_rate(variant: Variant) -> float | None:
    return variant.gate.escapes.rate if variant.gate else None


def _false_reject_percent(variant: Variant) -> float:
    return 100 * (variant.gate.false_rejects.rate or 0) if variant.gate else 0


def _typical_ms(variant: Variant) -> float:
    milliseconds = typical_ms(variant)
    assert milliseconds is not None
    return milliseconds


def _worst_ms(variant: Variant) -> float | None:
    """What `max_latency` bounds."""
    return variant.cascade.worst_ms if variant.cascade else typical_ms(variant)
