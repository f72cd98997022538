"""The top of a page: what to ship, what it costs, and whether a CNN would have done."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vitedge.measure.budget import clearly_misses, meets
from vitedge.measure.recommendation import obstacle, with_usual_drop
from vitedge.measure.results import Budget, Results, Variant, typical_ms
from vitedge.measure.verdict import (
    describe_change,
    describe_change_interval,
    describe_interval,
    rival_baseline,
)
from vitedge.outputs.figures import TOP1
from vitedge.outputs.metrics import title_of
from vitedge.report.cells import milliseconds


@dataclass(frozen=True)
class Answer:
    question: str
    short: str
    detail: str


def answers(results: Results) -> list[Answer]:
    picked = results.picked
    found = [_what_to_ship(picked, results), *_errors(picked, results.budget)]
    found.append(_cost(picked, results))
    if len(results.variants) > 1:
        # A student may itself be a CNN.
        other = "another" if results.variant(results.chosen).is_student else "a"
        found.append(Answer(f"Would {other} small CNN have done?", *_cnn(results)))
    return found


def run_command(results: Results) -> str | None:
    """From within the run folder."""
    best = results.variant(results.recommended)
    is_unfit = results.decision == "ship-nothing" or obstacle(best, results.budget)
    bundle = None if is_unfit else best.bundle
    return bundle and f"python {shlex.quote(f'{bundle}/predict.py')} IMAGE"


def _what_to_ship(picked: Variant, results: Results) -> Answer:
    facts = _speed_and_size(picked, results)
    if picked.accuracy is None:
        return Answer("Exported", picked.name, facts)
    why, keeps = obstacle(picked, results.budget), results.decision == "keep-original"
    if why or keeps:
        detail = f"{picked.name} {why}. {facts}" if why else facts
        return Answer("Decision", "Keep the original" if keeps else "Nothing is ready", detail)
    if results.decision == "unproved":
        return Answer("Decision", "Too few images to tell", f"{picked.name}: {facts}")
    return Answer("Ship", picked.name, facts)


def _errors(model: Variant, budget: Budget) -> Iterator[Answer]:
    if not (gate := model.gate):
        return
    for question, rate, limit in (
        ("Missed defects", gate.escapes, budget.max_escape),
        ("Rejected good parts", gate.false_rejects, budget.max_false_rejects),
    ):
        allowed = f" {100 * limit:.3g}% is allowed." if limit else ""
        detail = f"{rate.rate or 0:.1%}, and at most {rate.upper_bound:.1%}.{allowed}"
        yield Answer(question, f"{rate.count} of {rate.total}", detail)


def _speed_and_size(best: Variant, results: Results) -> str:
    facts = [f"{milliseconds(typical_ms(best))} ms" if best.latency_ms else "Not timed"]
    if best.cascade and best.cascade.worst_ms:
        facts[0] += f" on the mean and {milliseconds(best.cascade.worst_ms)} at worst"
    if best.speedup and best.name != results.reference:
        facts.append(f"{best.speedup:.2f}x the original's speed")
    said = ", ".join([*facts, f"{best.size_mb:.1f} MB", best.precision.upper()]) + "."
    weights = (
        f" A student, with the weights of {best.source} (licence: {best.licence or 'unknown'})."
    )
    return said + weights * best.is_student


def _cost(best: Variant, results: Results) -> Answer:
    if best.accuracy is None or best.accuracy_ci is None:
        return Answer("Accuracy", "Not measured", "Run vitedge evaluate on the bundle.")
    images = f" on {results.data.scoring_images:,} images" if results.data else ""
    if best.name == results.reference or best.drop is None or best.drop_ci is None:
        interval = describe_interval(best.accuracy_ci)
        return Answer(
            "Accuracy", f"{best.accuracy:.2f}% {title_of(best.metric)}", f"{interval}{images}."
        )
    scores = f"{best.accuracy:.2f}% against {best.accuracy + best.drop:.2f}%{images}."
    detail = f"{describe_change_interval(best.drop_ci)}. {scores}"
    title = "Accuracy" if best.metric == TOP1 else title_of(best.metric)
    return Answer(title, describe_change(best.drop).capitalize(), detail)


def _cnn(results: Results) -> tuple[str, str]:
    if not (cnn := rival_baseline(results)):
        is_asked = any(variant.role == "baseline" for variant in results.variants)
        return "Unknown", "No CNN could be scored." if is_asked else "None was asked for."
    chosen, budget = results.variant(results.chosen), results.budget
    if results.picked.role == "baseline":
        cnn = results.picked
    limits = replace(with_usual_drop(budget), max_drop=budget.max_drop)
    if budget.max_drop is None:
        limits = replace(limits, max_drop=min(max(chosen.drop or 0, 0), 100))
    if cnn.name == results.recommended:
        short = "Probably" if results.decision == "unproved" else "Yes"
    elif not meets(cnn, limits):
        short = "No" if clearly_misses(cnn, limits) else "Not on these images"
    elif cnn.latency_ms and (typical_ms(cnn) or 0) >= (typical_ms(chosen) or 0):
        short = "As accurate, but no faster"
    else:
        return "Perhaps", f"{_beside(cnn, chosen)} Images that do not score did not show that."
    return short, _beside(cnn, chosen)


def _beside(baseline: Variant, other: Variant) -> str:
    said = f"{baseline.name} scores {baseline.accuracy:.2f}%"
    if baseline.latency_ms and other.latency_ms:
        said += f" in {milliseconds(typical_ms(baseline))} ms"
        theirs = milliseconds(typical_ms(other))
        return f"{said}; {other.name}, {other.accuracy:.2f}% in {theirs} ms."
    return f"{said}, and was not timed."
