"""One sentence on what to ship. It rests on measured latency and measured accuracy alone."""

from collections.abc import Sequence
from dataclasses import replace

from vitedge.measure.results import Budget, Variant
from vitedge.outputs.figures import ClassFigures
from vitedge.support.constraints import Constraints

# Absorbs the float error in a drop that is exactly the budget.
SLACK = 1e-9


def check_budget(chosen: Variant, constraints: Constraints) -> Budget:
    if constraints == Constraints():
        return Budget()
    limits = {key: getattr(constraints, key) for key in Budget.model_fields if key != "met"}
    return Budget(**limits, met=meets(chosen, constraints))


def choose(made: Sequence[Variant], constraints: Constraints) -> Variant:
    """Of several recipes' models, the fastest within the budget, or else the most accurate.

    With no budget it is the first.
    """
    if constraints == Constraints():
        return made[0]
    if fit := [variant for variant in made if meets(variant, constraints)]:
        return min(fit, key=lambda each: _median(each) if each.latency_ms else each.gmacs_exported)
    return min(made, key=lambda each: each.drop or 0)


def recommend(variants: Sequence[Variant], chosen: Variant, constraints: Constraints) -> Variant:
    """The fastest within the budget or, with no `max_drop`, of those as accurate as `chosen`.

    Under `max_latency` it is the most accurate. Where nothing was timed, no baseline can be called
    better.
    """
    if not chosen.latency_ms:
        return chosen if meets(chosen, constraints) else variants[0]
    if constraints.max_latency is not None:
        quick = [variant for variant in comparable(variants) if meets(variant, constraints)]
        return min(
            quick, key=lambda each: (round(each.drop or 0, 6), _median(each)), default=chosen
        )
    points = max(chosen.drop or 0, 0) if constraints.max_drop is None else constraints.max_drop
    # Any model can hold an escape rate, by rejecting everything.
    rejects = max(
        _false_rejects(variants[0]) + points,
        _false_rejects(chosen) * (constraints.max_drop is None),
    )
    fit = [
        variant
        for variant in comparable(variants)
        if meets(variant, replace(constraints, max_drop=points))
        and (variant is chosen or _false_rejects(variant) <= rejects + SLACK)
    ]
    return min(fit, key=_median, default=variants[0])


def verdict(variants: Sequence[Variant], chosen: Variant, budget: Budget, best: Variant) -> str:
    pace = f"runs at {_pace(chosen)} and " if chosen.latency_ms else ""
    sentence = f"{chosen.name} {pace}{_cost(chosen)}{_against_budget(chosen, budget)}"
    if not chosen.latency_ms:
        return f"{sentence}; its speed is unknown until it is measured with --device."
    if best.role == "reference":
        if not _is_within(_escapes(best), budget.max_escape):
            return f"{sentence}; the original misses too many as well."
        return f"{sentence}; keep the original."
    if best is not chosen:
        return f"{sentence}; use {best.name}, which runs at {_pace(best)} and {_cost(best)}."
    baselines = [variant for variant in variants if variant.role == "baseline"]
    if scored := comparable(baselines):
        return f"{sentence}; {_against(min(scored, key=lambda each: each.drop or 0), chosen)}."
    return sentence + ("; no baseline's accuracy could be measured." if baselines else ".")


def lone_verdict(variant: Variant, images: int, budget: Budget) -> str:
    """For a run with one model, and so nothing to compare."""
    assert variant.top1_ci is not None
    low, high = variant.top1_ci
    return (
        f"{variant.name} scores {variant.top1:.2f}% top-1 (95% interval {low:.2f} to {high:.2f}) "
        f"on {images} images that it was not trained on, in {_median(variant):.1f} ms"
        f"{_against_budget(variant, budget)}."
    )


def _against_budget(variant: Variant, budget: Budget) -> str:
    said = ""
    if budget.max_drop is not None:
        said += f", {_side(variant.drop, budget.max_drop)} the {budget.max_drop:g}-point budget"
    if budget.max_latency is not None:
        said += (
            f", {_side(_median(variant), budget.max_latency)} the {budget.max_latency:g} ms allowed"
        )
    if budget.max_class_drop is not None and (worst := _worst_class(variant)):
        side = _side(worst.drop, budget.max_class_drop)
        who = (
            f"'{worst.label}' loses most, {worst.drop:.1f} points" if (worst.drop or 0) > 0 else ""
        )
        said += f"; {who or 'no class loses'}, {side} the {budget.max_class_drop:g} allowed"
    if budget.max_escape is not None and variant.gate:
        escapes, most = variant.gate.escapes, budget.max_escape
        side = _side(escapes.rate, most)
        is_unproven = side == "within" and escapes.upper_bound > most
        said += (
            f"; it misses {escapes.count} of {escapes.total} defects, "
            f"{side if escapes.total else 'which says nothing of'} the {100 * most:g}% allowed"
            f"{' but too few to prove it' * is_unproven}"
        )
    return said


def _side(value: float | None, limit: float) -> str:
    return "within" if _is_within(value, limit) else "over"


def _against(baseline: Variant, chosen: Variant) -> str:
    ratio, gap = _median(chosen) / _median(baseline), (baseline.drop or 0) - (chosen.drop or 0)
    speed = f"{ratio:.1f}x faster" if ratio >= 1 else f"{1 / ratio:.1f}x slower"
    joint = "but" if (ratio >= 1) == (gap > 0) else "and"
    quality = f"{abs(gap):.2f} points {'less' if gap > 0 else 'more'} accurate"
    if abs(gap) < SLACK:
        joint, quality = "and", "as accurate"
    return f"the most accurate baseline, {baseline.name}, is {speed} {joint} {quality}"


def _pace(variant: Variant) -> str:
    speedup = variant.speedup or 0
    slower = ", which is slower" if round(speedup, 2) < 1 else ""
    return f"{speedup:.2f}x the original's speed ({_median(variant):.1f} ms{slower})"


def _cost(variant: Variant) -> str:
    assert variant.drop is not None and variant.drop_ci is not None
    low, high = variant.drop_ci
    if variant.drop < 0:
        return f"gains {-variant.drop:.2f} top-1 points (95% interval {-high:.2f} to {-low:.2f})"
    return f"loses {variant.drop:.2f} top-1 points (95% interval {low:.2f} to {high:.2f})"


def comparable(variants: Sequence[Variant]) -> list[Variant]:
    return [
        variant
        for variant in variants
        if variant.accuracy_source == "measured" and not variant.collapsed
    ]


def meets(variant: Variant, constraints: Constraints | Budget) -> bool:
    worst = _worst_class(variant)
    return (
        _is_within(variant.drop, constraints.max_drop)
        and _is_within(worst.drop if worst else 0, constraints.max_class_drop)
        and _is_within(_escapes(variant), constraints.max_escape)
        and _is_within(
            variant.latency_ms.p50 if variant.latency_ms else None, constraints.max_latency
        )
    )


def _is_within(value: float | None, limit: float | None) -> bool:
    return limit is None or (value is not None and value <= limit + SLACK)


def _worst_class(variant: Variant) -> ClassFigures | None:
    compared = [each for each in variant.classes if each.drop is not None]
    return max(compared, key=lambda each: each.drop or 0, default=None)


def _escapes(variant: Variant) -> float | None:
    return variant.gate.escapes.rate if variant.gate else None


def _false_rejects(variant: Variant) -> float:
    return 100 * (variant.gate.false_rejects.rate or 0) if variant.gate else 0


def _median(variant: Variant) -> float:
    assert variant.latency_ms is not None
    return variant.latency_ms.p50
