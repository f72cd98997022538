"""The strategy of the pass `shrink`: sweep, prune greedily, and quantize, while the task allows."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from vitedge.deploy.harness import Harness
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.passes.base import Context, Pass
from vitedge.passes.cut import Resize
from vitedge.passes.prune import PruneHeads, PruneMlp, Pruning
from vitedge.passes.quantize import Quantize
from vitedge.passes.teach import FitHead
from vitedge.pipeline.build import apply_recipe, context_for, keep_answers
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search import sweep
from vitedge.recipe_search.criterion import AccuracyCriterion, criterion_for
from vitedge.support.messages import log
from vitedge.training.problem import Problem

PRUNING_RATIOS = 0.5, 0.25
MAX_PRUNING_TRIALS = 12


def without_shrink(problem: Problem, source: Model, harness: Harness, recipe: Recipe) -> Recipe:
    """With the passes that `shrink` chooses in its place, which is the last."""
    if not recipe.judging_images:
        return recipe
    model, earlier = copy.deepcopy(source), replace(recipe, passes=recipe.passes[:-1])
    keep_answers(problem, model, recipe.passes)
    earlier = apply_recipe(problem, model, earlier)
    context = context_for(problem, model, earlier)
    chosen = shrink(harness, model, context, recipe.judging_images)
    source.card.note_fitted(context.images.used)
    return replace(earlier, passes=(*earlier.passes, *chosen))


def shrink(harness: Harness, model: Model, context: Context, judging_images: int) -> list[Pass]:
    criterion = criterion_for(model, context.problem, judging_images, harness)
    log.info(
        "On held-out training images the model scores %.1f%%, and may lose %.2g points.",
        *(criterion.reference_accuracy, criterion.allowed),
    )
    if not isinstance(model.network, ViT):
        tried = sweep.sweep_sizes(model, criterion, criterion.allowed)
        return [Resize(size=min(tried, key=lambda size: tried[size].bound)), FitHead()]
    on_sample = replace(context, problem=replace(context.problem, labelled=criterion.images))
    latency, trials = sweep.fit_latency_model(model, harness), []
    for start in sweep.sweep_resolution_and_depth(model, criterion, on_sample, latency):
        trials.append(greedy := _Greedy(copy.deepcopy(model), criterion, on_sample, []))
        greedy.steps += [done for step in start for done in step.apply(greedy.model, on_sample)]
        shape = greedy.model.vit.structure
        facts = *shape.image_size, len(shape.blocks), shape.readout
        log.info("Starting from %dx%d px and %d blocks, with the readout `%s`.", *facts)
        if sweep.is_prunable(model.vit.structure, start):
            greedy.prune()
        if "int8" in harness.target.precisions:
            # Rounding is one try and not a search, so it needs no margin against a lucky draw.
            greedy.attempt(Quantize(mode="auto"), "INT8", margins=0)
    shapes = [each.model.vit.structure for each in trials]
    best = trials[np.argmin([latency.of(shape, shape.quantized) for shape in shapes])]
    # What was judged on a sample is fitted on all of the images.
    *body, head = best.steps
    return [*body, head.model_copy(update={"penalty": None})]


@dataclass
class _Greedy:
    """Each change is tried on a copy, with a new head, and kept if the criterion accepts it."""

    model: Model
    criterion: AccuracyCriterion
    context: Context
    steps: list[Pass]

    def prune(self) -> None:
        """MLPs and heads in turn, in smaller steps once a larger one has failed."""
        kinds: list[Callable[..., Pruning]] = [PruneMlp, PruneHeads]
        waiting = [(kind, list(PRUNING_RATIOS)) for kind in kinds]
        for _ in range(MAX_PRUNING_TRIALS):
            if not waiting:
                return
            kind, ratios = waiting.pop(0)
            step, shape = kind(ratio=ratios[0]), self.model.vit.structure
            is_possible = 0 < step.count(shape) <= step.most(shape)
            if not (is_possible and self.attempt(step, f"{step.ratio:.0%} fewer {step.what}")):
                ratios = ratios[1:]
            if ratios:
                waiting.append((kind, ratios))

    def attempt(self, step: Pass, what: str, margins: float = 1) -> bool:
        trial = copy.deepcopy(self.model)
        done = step.apply(trial, self.context)
        head, solution = FitHead().fit(trial, self.context)
        is_accepted = self.criterion.excess(solution.held_out, margins) <= 0
        accuracy = self.criterion.accuracy(solution.held_out)
        log.info("With %s: %.1f%%, %s.", what, accuracy, "kept" if is_accepted else "not kept")
        if is_accepted:
            self.model.network, self.model.card = trial.network, trial.card
            self.steps += [*done, head]
        return is_accepted
