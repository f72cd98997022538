"""One sentence on what to ship. It rests on measured latency and measured accuracy alone."""

from collections.abc import Sequence

from vitedge.measure.results import Budget, Variant

# Absorbs the float error in a drop that is exactly the budget.
SLACK = 1e-9


def judge_budget(chosen: Variant, max_drop: float | None) -> Budget:
    if max_drop is None:
        return Budget()
    return Budget(max_drop=max_drop, met=_is_within(chosen, max_drop))


def recommend(variants: Sequence[Variant], chosen: Variant, max_drop: float | None) -> Variant:
    """The fastest within the budget or, with no budget, of those as accurate as `chosen`.

    Where nothing was timed, no baseline can be called better.
    """
    if not chosen.latency_ms:
        return chosen if max_drop is None or _is_within(chosen, max_drop) else variants[0]
    allowed = max(chosen.drop or 0, 0) if max_drop is None else max_drop
    fit = [variant for variant in _comparable(variants) if _is_within(variant, allowed)]
    return min(fit, key=_median)


def verdict(variants: Sequence[Variant], chosen: Variant, budget: Budget, best: Variant) -> str:
    pace = f"runs at {_pace(chosen)} and " if chosen.latency_ms else ""
    sentence = f"{chosen.name} {pace}{_cost(chosen)}"
    if budget.met is not None:
        side = "within" if budget.met else "over"
        sentence += f", {side} the {budget.max_drop:g}-point budget"
    if not chosen.latency_ms:
        return f"{sentence}; its speed is unknown until it is measured with --device."
    if best.role == "reference":
        return f"{sentence}; keep the original."
    if best is not chosen:
        return f"{sentence}; use {best.name}, which runs at {_pace(best)} and {_cost(best)}."
    baselines = [variant for variant in variants if variant.role == "baseline"]
    if rivals := _comparable(baselines):
        return f"{sentence}; {_against(min(rivals, key=lambda rival: rival.drop or 0), chosen)}."
    return sentence + ("; no baseline's accuracy could be measured." if baselines else ".")


def lone_verdict(variant: Variant, images: int) -> str:
    """For a run with one model, and so nothing to compare."""
    assert variant.top1_ci is not None
    low, high = variant.top1_ci
    return (
        f"{variant.name} scores {variant.top1:.2f}% top-1 (95% interval {low:.2f} to {high:.2f}) "
        f"on {images} images that it was not trained on, in {_median(variant):.1f} ms."
    )


def _against(rival: Variant, chosen: Variant) -> str:
    ratio, gap = _median(chosen) / _median(rival), (rival.drop or 0) - (chosen.drop or 0)
    speed = f"{ratio:.1f}x faster" if ratio >= 1 else f"{1 / ratio:.1f}x slower"
    joint = "but" if (ratio >= 1) == (gap > 0) else "and"
    quality = f"{abs(gap):.2f} points {'less' if gap > 0 else 'more'} accurate"
    return f"the most accurate baseline, {rival.name}, is {speed} {joint} {quality}"


def _pace(variant: Variant) -> str:
    speedup = variant.speedup or 0
    slower = ", which is slower" if speedup < 1 else ""
    return f"{speedup:.2f}x the original's speed ({_median(variant):.1f} ms{slower})"


def _cost(variant: Variant) -> str:
    assert variant.drop is not None and variant.drop_ci is not None
    low, high = variant.drop_ci
    if variant.drop < 0:
        return f"gains {-variant.drop:.2f} top-1 points (95% interval {-high:.2f} to {-low:.2f})"
    return f"loses {variant.drop:.2f} top-1 points (95% interval {low:.2f} to {high:.2f})"


def _comparable(variants: Sequence[Variant]) -> list[Variant]:
    return [
        variant
        for variant in variants
        if variant.accuracy_source == "measured" and not variant.collapsed
    ]


def _is_within(variant: Variant, points: float) -> bool:
    return variant.drop is not None and variant.drop <= points + SLACK


def _median(variant: Variant) -> float:
    assert variant.latency_ms is not None
    return variant.latency_ms.p50
