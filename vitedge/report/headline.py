"""The top of a page: what to ship, what it costs, and whether a CNN would have done."""

import shlex
from dataclasses import dataclass

from vitedge.measure.budget import meets
from vitedge.measure.recommendation import comparable, obstacle
from vitedge.measure.results import Results, Variant, typical_ms
from vitedge.measure.verdict import describe_interval
from vitedge.outputs.figures import TOP1
from vitedge.outputs.metrics import title_of
from vitedge.report.cells import milliseconds


@dataclass(frozen=True)
class Answer:
    question: str
    short: str
    detail: str


def answers(results: Results) -> list[Answer]:
    best = results.variant(results.recommended)
    found = [_what_to_ship(best, results), _cost(best, results)]
    if len(results.variants) > 1:
        # A student may itself be a CNN.
        rival = "baseline" if results.variant(results.chosen).is_student else "CNN"
        found.append(Answer(f"Would a {rival} have done?", *_cnn(best, results)))
    return found


def run_command(results: Results) -> str | None:
    """From within the run folder."""
    best = results.variant(results.recommended)
    bundle = None if obstacle(best, results.budget) else best.bundle
    return bundle and f"python {shlex.quote(f'{bundle}/predict.py')} IMAGE"


def _what_to_ship(best: Variant, results: Results) -> Answer:
    facts = _speed_and_size(best, results)
    if best.accuracy is None:
        return Answer("Exported", best.name, facts)
    if why := obstacle(best, results.budget):
        return Answer("Decision", "Nothing is ready", f"{best.name} {why}. {facts}")
    return Answer("Ship", best.name, facts)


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
    detail = f"{describe_interval(best.drop_ci)}. {scores}"
    return Answer(
        f"Drop in {'accuracy' if best.metric == TOP1 else title_of(best.metric)}",
        f"{best.drop:z.2f} points",
        detail,
    )


def _cnn(best: Variant, results: Results) -> tuple[str, str]:
    baselines = [variant for variant in results.variants if variant.role == "baseline"]
    if not (scored := comparable(baselines)):
        return "Unknown", "No CNN could be scored." if baselines else "No baseline was asked for."
    chosen, budget = results.variant(results.chosen), results.budget
    if best.role == "baseline":
        return "Yes", _beside(best, chosen)
    if budget.max_drop is None:
        budget = budget.model_copy(update={"max_drop": max(chosen.drop or 0, 0)})
    if fit := [each for each in scored if meets(each, budget)]:
        cnn = min(fit, key=lambda each: typical_ms(each) or 0)
        return "As accurate, but not better" if cnn.latency_ms else "Perhaps", _beside(cnn, best)
    cnn = min(scored, key=lambda each: each.drop or 0)
    is_unproven = cnn.drop_ci and cnn.drop_ci[0] <= (budget.max_drop or 0) < (cnn.drop or 0)
    return "Not on these images" if is_unproven else "No", _beside(cnn, best)


def _beside(baseline: Variant, other: Variant) -> str:
    said = f"{baseline.name} scores {baseline.accuracy:.2f}%"
    if baseline.latency_ms and other.latency_ms:
        said += f" in {milliseconds(typical_ms(baseline))} ms"
        theirs = milliseconds(typical_ms(other))
        return f"{said}; {other.name}, {other.accuracy:.2f}% in {theirs} ms."
    return f"{said}, and was not timed."
