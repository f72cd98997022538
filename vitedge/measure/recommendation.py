"""Which model to ship. Only measured figures are used, and no difference within the noise."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from vitedge.measure.budget import Limits, is_within, meets
from vitedge.measure.results import Variant, typical_ms
from vitedge.measure.timing_noise import differ
from vitedge.outputs.class_metrics import commonest_share, is_near_chance
from vitedge.support.constraints import Constraints


def choose(compressed: Sequence[Variant], constraints: Constraints) -> Variant:
    """Of several recipes' models, the fastest within the budget, or else the most accurate.

    With no budget it is the first.
    """
    if constraints == Constraints():
        return compressed[0]
    if within := [variant for variant in compressed if meets(variant, constraints)]:
        sound = [each for each in within if not has_lost_most(each)] or within
        return min(sound, key=lambda each: typical_ms(each) or each.gmacs_exported or 0)
    return min(compressed, key=lambda each: each.drop or 0)


def recommend(variants: Sequence[Variant], chosen: Variant, constraints: Constraints) -> Variant:
    """The fastest within the budget or, with no `max_drop`, of those as accurate as `chosen`.

    Under `max_latency` alone it is the most accurate. Where nothing was timed, no baseline can be
    called better.
    """
    original = variants[0]
    fit = [each for each in comparable(variants) if not obstacle(each, constraints)]
    if not chosen.latency_ms:
        return chosen if chosen in fit else original
    if constraints.max_latency is not None and constraints.max_drop is None:
        return min(fit, key=lambda each: (round(each.drop or 0, 6), _ms(each)), default=chosen)
    # Any model can meet an escape rate by rejecting everything, so false rejects are limited too.
    max_drop, max_rejects = constraints.max_drop, 0.0
    if max_drop is None and has_lost_most(chosen):
        max_drop = 0
    elif max_drop is None:
        max_drop, max_rejects = max(chosen.drop or 0, 0), _false_reject_percent(chosen)
    max_rejects = max(max_rejects, _false_reject_percent(original) + max_drop)
    within = [
        each
        for each in fit
        if meets(each, replace(constraints, max_drop=max_drop))
        and (each is chosen or is_within(_false_reject_percent(each), max_rejects))
    ]
    fastest = min(within, key=_ms, default=original)
    as_fast = (each for each in within if not differ(each.speedup_ci, fastest.speedup_ci))
    return next((each for each in as_fast if each is original or each is chosen), fastest)


def obstacle(variant: Variant, limits: Limits) -> str | None:
    """Why it must not be shipped, as the end of a sentence about it."""
    if has_lost_most(variant):
        return "lost most of its accuracy"
    if not meets(variant, limits):
        return "misses the budget"
    if _has_learned_nothing(variant):
        return "is no better than always giving the commonest class"
    return None


def has_lost_most(variant: Variant) -> bool:
    """Half of all that the original had, or of what it clearly had over guessing."""
    if variant.accuracy is None or not variant.drop or not variant.drop_ci or variant.drop < 0:
        return False
    before, classes = variant.accuracy + variant.drop, len(variant.classes)
    over_guessing = before - 100 / classes if classes > 1 else before
    return 2 * variant.drop > before or (
        variant.drop_ci[0] > 0 and 2 * variant.drop > over_guessing
    )


def comparable(variants: Sequence[Variant]) -> list[Variant]:
    """Those whose accuracy was measured here, and did not collapse under INT8."""
    measured = (variant for variant in variants if variant.accuracy_source == "measured")
    return [variant for variant in measured if not variant.collapsed]


def _has_learned_nothing(variant: Variant) -> bool:
    """Where defects are rare, a useful model may score below the commonest class's share."""
    if variant.top1 is None or len(variant.classes) < 2:
        return False
    recall = fmean(each.recall for each in variant.classes)
    is_no_better = is_within(variant.top1, commonest_share(variant.classes))
    return is_no_better and is_near_chance(recall, len(variant.classes))


def _false_reject_percent(variant: Variant) -> float:
    return 100 * (variant.gate.false_rejects.rate or 0) if variant.gate else 0


def _ms(variant: Variant) -> float:
    return typical_ms(variant) or 0
