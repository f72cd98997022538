"""The top of a page: what to ship, what it costs, and what to try next.

Advice speaks only if the run's figures give it cause, beyond their noise.
"""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from scipy.stats import binomtest

from vitedge.measure.recommendation import clearly_misses, meets, obstacle, with_usual_drop
from vitedge.measure.results import (
    Analysis,
    Budget,
    Results,
    Variant,
    typical_ms,
    varies_by_image,
    worst_ms,
)
from vitedge.measure.verdict import (
    describe_change,
    describe_change_interval,
    describe_interval,
    rival_baseline,
)
from vitedge.report.cells import milliseconds
from vitedge.report.summary import answers_lost
from vitedge.runtime.device.jobs import CHOOSING_TOKENS
from vitedge.tasks.figures import CONFIDENCE, TOP1
from vitedge.tasks.metrics import METRICS, title_of

REMEDIES = {
    "reduce_tokens": "Keep more tokens in the early blocks",
    "prune_heads": "Lower its ratio",
    "prune_mlp": "Lower its ratio",
    "low_rank": "Lower its ratio",
    "drop_blocks": "Drop fewer blocks",
    "resize": "Keep a higher resolution",
    "quantize": "Lower `float_above`, or follow it with `qat`",
    "quantize_weights": "Give it more bits, or smaller groups",
}
# Below these, a figure is not worth a reader's time.
MIN_GAIN, MIN_CHANGED, MIN_SIZE_SAVED = 1.03, 1.0, 0.1
GOOD_AUROC = 99
LAYER_SHARE, MIN_DIVERGENCE, TOKEN_SHARE = 0.25, 1e-3, 0.12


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
        if rate.total:
            yield Answer(question, f"{rate.count} of {rate.total}", detail)
        else:
            yield Answer(question, "Not measured", "No test image shows one.")


def _speed_and_size(best: Variant, results: Results) -> str:
    facts = [f"{milliseconds(typical_ms(best))} ms" if best.latency_ms else "Not timed"]
    if varies_by_image(best) and (worst := worst_ms(best)):
        facts[0] += f" on the mean and {milliseconds(worst)} at worst"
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
        return "Perhaps", f"{_beside(cnn, chosen)} The validation images did not show that."
    return short, _beside(cnn, chosen)


def _beside(baseline: Variant, other: Variant) -> str:
    said = f"{baseline.name} scores {baseline.accuracy:.2f}%"
    if baseline.latency_ms and other.latency_ms:
        said += f" in {milliseconds(typical_ms(baseline))} ms"
        theirs = milliseconds(typical_ms(other))
        return f"{said}; {other.name}, {other.accuracy:.2f}% in {theirs} ms."
    return f"{said}, and was not timed."


def advised_model(results: Results) -> Variant:
    """The picked one. Where that is the original, it is the one that failed to replace it."""
    best = results.picked
    return results.variant(results.chosen) if best.role == "reference" else best


def advice(results: Results) -> list[str]:
    model = advised_model(results)
    if model.role == "reference":
        return [*_on_errors(results, model)]
    analysis = model.analysis or Analysis()
    is_over = (model.drop or 0) > (results.budget.max_drop or math.inf)
    has_lost = is_over or bool(model.drop_ci and model.drop_ci[0] > 0)
    return [
        *_on_errors(results, model),
        *_on_budget(results, model),
        *_on_speed(analysis),
        *(_on_changed_answers(analysis) if has_lost else ()),
        *_on_layers(analysis),
        *_on_classes(results, model),
    ]


def _on_errors(results: Results, model: Variant) -> Iterator[str]:
    budget = results.budget
    limits = Budget(max_escape=budget.max_escape, max_false_rejects=budget.max_false_rejects)
    if model.anomaly and (model.accuracy or 0) < GOOD_AUROC:
        yield "Small defects need a larger `--size`, a `--roi` or `--tile`."
    elif not (model.anomaly or meets(model, limits)):
        yield "Look for wrong labels in the mistakes below, and in any image that a warning names."
        yield "Small defects need `--roi` or a larger `--size`, and subtle ones `--mode full`."


def _on_budget(results: Results, model: Variant) -> Iterator[str]:
    budget, most = results.budget, results.budget.max_drop
    is_named = results.metric != TOP1 and results.metric in METRICS
    search = "vitedge search" + f" --metric {results.metric}" * is_named
    if not model.latency_ms:
        yield "Nothing was timed. Give `--device USER@HOST` to measure on the target."
    if budget.met is None:
        yield f"No budget was set. `{search} --max-drop 1` finds the fastest within a point."
    elif most is not None and not results.search and model.drop is not None and model.drop_ci:
        if model.drop > most:
            yield f"The budget was missed. `{search} --max-drop {most:g}` aims at it."
        elif model.drop < most / 2 and model.drop_ci[1] < most:
            yield f"There is room in the budget. `{search} --max-drop {most:g}` spends it."


def _on_speed(analysis: Analysis) -> Iterator[str]:
    for before, step in pairwise(analysis.steps):
        name, size = step.passes[0] if step.passes else "", step.size_mb / before.size_mb
        if name in REMEDIES and step.gain_ci and step.gain_ci[1] < MIN_GAIN:
            gave = f"`{name}` gave at most {step.gain_ci[1]:.2f}x the speed here"
            if size < 1 - MIN_SIZE_SAVED:
                yield f"{gave}, at {size:.0%} of the size. Keep it only if size matters."
            else:
                yield f"{gave}. Try without it."
    spent = analysis.operators_ms
    if spent.get(CHOOSING_TOKENS, 0) > TOKEN_SHARE * sum(spent.values()):
        part = spent[CHOOSING_TOKENS] / sum(spent.values())
        yield f"Choosing tokens takes {part:.0%} of the time. Cut in fewer blocks, and deeper."


def _on_changed_answers(analysis: Analysis) -> Iterator[str]:
    """A pass is blamed only if a sign test sets it apart from the one that changed next most."""
    changed = [
        (max(before.agreement - step.agreement, 0), step.passes[0])
        for before, step in pairwise(analysis.steps)
        if before.agreement is not None and step.agreement is not None
    ]
    (share, worst), (next_share, _), *_ = sorted([*changed, (0, ""), (0, "")], reverse=True)
    counts = [round(each * analysis.step_images / 100) for each in (share, next_share)]
    if worst not in REMEDIES or share < MIN_CHANGED or not _clearly_exceeds(*counts, among=1):
        return
    yield f"`{worst}` changed most answers, {share:.1f} in 100. {REMEDIES[worst]}."
    trained = {"distill", "qat", "fit_head"}
    if all(trained.isdisjoint(step.passes) for step in analysis.steps) and "quant" not in worst:
        yield "A `distill` pass before rounding can win back part of the loss, with no labels."


def _on_layers(analysis: Analysis) -> Iterator[str]:
    rounded = {layer.name: layer.rounding for layer in analysis.layers if layer.quantized}
    worst = max(rounded, key=rounded.__getitem__, default="")
    if worst and rounded[worst] > max(LAYER_SHARE * sum(rounded.values()), MIN_DIVERGENCE):
        part = rounded[worst] / sum(rounded.values())
        yield f"`{worst}` is {part:.0%} of what rounding costs. Add it to `float_layers`."


def _on_classes(results: Results, model: Variant) -> Iterator[str]:
    worst = max(model.classes, key=answers_lost, default=None)
    if not worst or results.budget.max_class_drop is not None:
        return
    if _clearly_exceeds(worst.lost or 0, worst.gained or 0, among=len(model.classes)):
        yield (
            f"The class that lost most lost {answers_lost(worst)} answers of its {worst.images}. "
            "`--max-class-drop` bounds that."
        )


def _clearly_exceeds(count: int, other: int, *, among: int) -> bool:
    """By a sign test, with Bonferroni's correction for being the largest `among` so many."""
    if count <= other:
        return False
    test = binomtest(count, count + other, alternative="greater")
    return bool(test.pvalue * among < 1 - CONFIDENCE)
