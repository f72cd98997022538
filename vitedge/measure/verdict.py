"""The verdict: what to ship, and then why, in short sentences."""

from collections.abc import Iterator, Sequence

from vitedge.measure.budget import (
    check_budget,
    is_within,
    latency_is_proved,
    worst_class,
    worst_ms,
)
from vitedge.measure.recommendation import comparable, has_lost_most, obstacle
from vitedge.measure.results import Budget, Variant, typical_ms
from vitedge.outputs.figures import TOP1, Interval, Scores
from vitedge.outputs.metrics import COSINE, title_of

# Below this cosine, in points, queries should not be looked up among the original's embeddings.
SAME_SPACE = 98


def verdict(variants: Sequence[Variant], chosen: Variant, budget: Budget, best: Variant) -> str:
    if why := obstacle(best, budget):
        name = "The original" if best.role == "reference" else best.name
        said = [f"Ship nothing yet. {name} {why}."]
    elif best.role == "reference":
        said = ["Keep the original."]
    else:
        said = [f"Ship {best.name}{'' if best.latency_ms else ', once it is timed'}."]
    subject = chosen if best.role == "reference" else best
    said += _describe(subject, budget, "It" if subject is best else subject.name)
    if subject is not chosen:
        said += _describe_runner_up(chosen, budget)
    elif subject is best and best.latency_ms and not why:
        said += _describe_baselines(variants, best)
    return " ".join(said)


def lone_verdict(variant: Variant, images: int, budget: Budget) -> str:
    """For a run with one model, and so nothing to compare."""
    why = obstacle(variant, budget)
    said = [
        f"Ship nothing yet. {variant.name} {why}."
        if why
        else f"Ship {variant.name}, or compress it.",
        f"It scores {describe_accuracy(variant)} on {images} images that it was not trained on.",
        f"It takes {describe_ms(typical_ms(variant) or 0)} ms.",
    ]
    return " ".join([*said, *describe_limits(variant, budget)])


def describe_interval(interval: Interval) -> str:
    return "95% interval {:z.2f} to {:z.2f}".format(*interval)


def describe_accuracy(scores: Scores) -> str:
    assert scores.accuracy_ci is not None
    interval = describe_interval(scores.accuracy_ci)
    return f"{scores.accuracy:.2f}% {title_of(scores.metric)} ({interval})"


def describe_cosine(variant: Variant) -> Iterator[str]:
    """Recall@1 would not show that embeddings no longer match an index of the original's."""
    if (cosine := variant.metrics.get(COSINE.name)) is not None and variant.role != "reference":
        advice = ", so make your index again with it" if cosine < SAME_SPACE else ""
        yield f"Its mean cosine to the original is {cosine / 100:.4f}{advice}."


def describe_ms(milliseconds: float) -> str:
    return f"{milliseconds:.2f}" if 0 < milliseconds < 10 else f"{milliseconds:.1f}"


def describe_speed(variant: Variant, subject: str, against: str = "the original's") -> str:
    speedup, time = variant.speedup or 0, f"{describe_ms(typical_ms(variant) or 0)} ms"
    if variant.cascade:
        time += f" on the mean and {describe_ms(worst_ms(variant) or 0)} at worst"
    low, high = variant.speedup_ci or (speedup, speedup)
    interval = f" ({describe_interval(variant.speedup_ci)})" if variant.speedup_ci else ""
    remark = " That is slower." if high < 1 else " That is within the noise." if low <= 1 else ""
    return f"{subject} runs at {speedup:.2f}x {against} speed{interval}, in {time}.{remark}"


def describe_drop(variant: Variant, budget: Budget, owner: str = "Its") -> str:
    assert variant.drop is not None and variant.drop_ci is not None
    title, interval = title_of(variant.metric), describe_interval(variant.drop_ci)
    drop = f"{title} drop" if variant.metric == TOP1 else f"drop in {title}"
    said = f"{owner} {drop} is {variant.drop:z.2f} points ({interval})"
    if (limit := budget.max_drop) is not None:
        said += f", {_within_or_over(variant.drop, limit)} the {limit:g}-point budget"
    return f"{said}.{' A drop below zero is a gain.' if round(variant.drop, 2) < 0 else ''}"


def describe_limits(variant: Variant, budget: Budget) -> Iterator[str]:
    """A sentence for each limit but `max_drop`, and one on what the images prove."""
    if (limit := budget.max_latency) is not None:
        yield f"Its time is {_within_or_over(worst_ms(variant), limit)} the {limit:g} ms allowed."
    if (limit := budget.max_class_drop) is not None and (worst := worst_class(variant)):
        drop = worst.drop or 0
        loss = f"'{worst.label}' loses most, {drop:.1f} points" if drop > 0 else "No class loses"
        yield f"{loss}, {_within_or_over(drop, limit)} the {limit:g} allowed."
    if (limit := budget.max_escape) is not None and variant.gate:
        escapes = variant.gate.escapes
        side = _within_or_over(escapes.rate, limit) if escapes.total else "which says nothing of"
        missed = f"{escapes.count} of {escapes.total} defects"
        yield f"It misses {missed}, {side} the {100 * limit:g}% allowed."
    own = check_budget(variant, budget)
    if own.proved:
        yield "The budget is proved."
    elif own.met:
        yield f"The budget is met but not proved: {_describe_lack(variant, own)}."


def _describe_lack(variant: Variant, budget: Budget) -> str:
    if budget.images_to_prove:
        return f"that would take about {budget.images_to_prove:,} scoring images"
    if not latency_is_proved(variant, budget):
        return "the time is within the noise of its limit"
    return "it is used up, so no number of images would do"


def _describe(variant: Variant, budget: Budget, subject: str) -> Iterator[str]:
    if variant.latency_ms:
        yield describe_speed(variant, subject)
    yield describe_drop(
        variant, budget, "Its" if variant.latency_ms or subject == "It" else f"{subject}'s"
    )
    yield from describe_cosine(variant)
    if subject != "It" and has_lost_most(variant):
        yield "That is most of its accuracy."
    yield from describe_limits(variant, budget)
    if not variant.latency_ms:
        yield "Its speed is unknown until it is measured with --device."


def _describe_runner_up(chosen: Variant, budget: Budget) -> Iterator[str]:
    """It is the model in `bundle/`, and so the one that the exit code is about."""
    yield (
        f"{chosen.name}, which is in bundle/, runs at {chosen.speedup:.2f}x with a drop of "
        f"{chosen.drop:z.2f} points."
    )
    if why := obstacle(chosen, budget):
        yield f"It {why}."


def _describe_baselines(variants: Sequence[Variant], best: Variant) -> Iterator[str]:
    baselines = [variant for variant in variants if variant.role == "baseline"]
    if scored := comparable(baselines):
        rival = min(scored, key=lambda each: (round(each.drop or 0, 6), typical_ms(each)))
        yield (
            f"The most accurate baseline, {rival.name}, runs at {rival.speedup:.2f}x with a drop "
            f"of {rival.drop:z.2f} points."
        )
    elif baselines:
        yield "No baseline's accuracy could be measured."


def _within_or_over(value: float | None, limit: float) -> str:
    return "within" if is_within(value, limit) else "over"
