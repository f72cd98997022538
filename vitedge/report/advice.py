"""What to try next. Each rule speaks only if the run's own figures give it cause."""

import math
from collections.abc import Iterator
from itertools import pairwise

from vitedge.measure.analysis_schema import Analysis
from vitedge.measure.results import Results, Variant
from vitedge.report.classes import answers_lost
from vitedge.runtime.device.operators import CHOOSING_TOKENS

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
# Below these, a figure may be noise, or is not worth a reader's time.
MIN_GAIN, MIN_CHANGED, MIN_ANSWERS = 1.03, 1.0, 3
LAYER_SHARE, MIN_DIVERGENCE, TOKEN_SHARE = 0.25, 1e-3, 0.12


def advice(results: Results) -> list[str]:
    chosen = results.variant(results.chosen)
    if chosen.role != "compressed":
        return []
    analysis = chosen.analysis or Analysis()
    return [
        *_on_budget(results, chosen),
        *_on_steps(analysis, has_lost=(chosen.drop or 0) > 0),
        *_on_layers(analysis),
        *_on_classes(results, chosen),
    ]


def _on_budget(results: Results, chosen: Variant) -> Iterator[str]:
    budget, most = results.budget, results.budget.max_drop
    if not chosen.latency_ms:
        yield "Nothing was timed. Give `--device USER@HOST` to measure on the target."
    if budget.met is None:
        yield "No budget was set. `vitedge search --max-drop 1` finds the fastest within a point."
    elif most is not None and not results.search and chosen.drop is not None:
        if chosen.drop > most:
            yield f"The budget was missed. `vitedge search --max-drop {most:g}` aims at it."
        elif chosen.drop < most / 2:
            yield f"There is room in the budget. `vitedge search --max-drop {most:g}` spends it."
    if most and chosen.drop_ci and results.data and chosen.drop_ci[0] < most < chosen.drop_ci[1]:
        reach = (chosen.drop_ci[1] - chosen.drop_ci[0]) / 2
        needed = math.ceil(results.data.scoring_images * (2 * reach / most) ** 2 / 100) * 100
        more = f" About {needed:,} would tell the drop to within {most / 2:g}."
        problem = "The interval reaches both sides of the budget, so these images cannot settle it."
        yield problem + (more if needed > results.data.scoring_images else "")


def _on_steps(analysis: Analysis, has_lost: bool) -> Iterator[str]:
    changed = {}
    for before, step in pairwise(analysis.steps):
        name = step.passes[0] if step.passes else ""
        if before.agreement is not None and step.agreement is not None and name in REMEDIES:
            changed[name] = before.agreement - step.agreement
        is_timed = step.speedup and before.speedup and name in REMEDIES
        if is_timed and (gain := (step.speedup or 0) / (before.speedup or 1)) < MIN_GAIN:
            yield (
                f"`{name}` gave {gain:.2f}x the speed here, at "
                f"{step.size_mb / before.size_mb:.0%} of the size. Try without it."
            )
    worst = max(changed, key=changed.__getitem__, default="")
    if has_lost and worst and changed[worst] >= MIN_CHANGED:
        yield f"`{worst}` changed most answers, {changed[worst]:.1f} in 100. {REMEDIES[worst]}."
        trained = {"distill", "qat", "fit_head"}
        if all(trained.isdisjoint(step.passes) for step in analysis.steps) and "quant" not in worst:
            yield "A `distill` pass before rounding can win back part of the loss, with no labels."
    spent = analysis.operators_ms
    if spent.get(CHOOSING_TOKENS, 0) > TOKEN_SHARE * sum(spent.values()):
        part = spent[CHOOSING_TOKENS] / sum(spent.values())
        yield f"Choosing tokens takes {part:.0%} of the time. Cut in fewer blocks, and deeper."


def _on_layers(analysis: Analysis) -> Iterator[str]:
    rounded = {layer.name: layer.rounding for layer in analysis.layers if layer.quantized}
    worst = max(rounded, key=rounded.__getitem__, default="")
    if worst and rounded[worst] > max(LAYER_SHARE * sum(rounded.values()), MIN_DIVERGENCE):
        part = rounded[worst] / sum(rounded.values())
        yield f"`{worst}` is {part:.0%} of what rounding costs. Add it to `float_layers`."


def _on_classes(results: Results, chosen: Variant) -> Iterator[str]:
    worst = max(chosen.classes, key=answers_lost, default=None)
    if worst and answers_lost(worst) >= MIN_ANSWERS and results.budget.max_class_drop is None:
        yield (
            f"The class that lost most lost {answers_lost(worst)} answers of its {worst.images}. "
            "`--max-class-drop` bounds that."
        )
