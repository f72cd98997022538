"""The fastest resolution, depth and tokens at which a model does the task, and the pass `shrink`.

One pass over the images at a resolution gives the features after every block, so each depth then
costs only a linear fit.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.deploy.harness import Harness
from vitedge.deploy.targets import Target
from vitedge.models.model import Model
from vitedge.models.network import ViTStructure
from vitedge.models.vit import ViT
from vitedge.passes.base import Context, Pass
from vitedge.passes.cut import DropBlocks, ReduceTokens, Resize
from vitedge.passes.prune import PruneHeads, PruneMlp, Pruning
from vitedge.passes.quantize import Quantize
from vitedge.passes.teach import FitHead, NewReadout
from vitedge.pipeline.build import apply_recipe, context_for, keep_answers
from vitedge.pipeline.recipe import Recipe, load_recipe
from vitedge.recipe_search import sweep
from vitedge.recipe_search.estimator import (
    AccuracyCriterion,
    AccuracyEstimator,
    Estimate,
    criterion_for,
)
from vitedge.recipe_search.latency import LatencyModel, LatencySampler
from vitedge.recipe_search.space import resized, search_space
from vitedge.support.messages import InputError, log
from vitedge.training.features import outputs
from vitedge.training.problem import Problem
from vitedge.training.supervised import with_pseudo_labelled

# Each is a share of the model's side, and the recipe whose token schedule it takes. Costs rise.
RESOLUTIONS: list[tuple[float, str | None]] = [
    *((side / 14, None) for side in (3, 4, 5, 6, 8)),
    (10 / 14, "balanced"),
    (1.0, "fast"),
    (12 / 14, "balanced"),
    (1.0, "balanced"),
    (1.0, None),
]
SWEPT_SCALES = sorted({scale for scale, _ in RESOLUTIONS})
# With fewer, choosing tokens takes longer than it saves.
MIN_PATCHES_TO_MERGE = 64
# If a resolution misses by this many points, the next is skipped, as it would fail too.
SKIP_AFTER_MISS = 5.0
# A trial on a model that kept more of its MACs takes minutes, and such a task has little to spare.
PRUNE_BELOW = 0.25
RUNNERS_UP = 2
UNCUT: list[Pass] = [FitHead()]
# The predicted latency, and then the multiply-accumulates to settle a tie.
Cost = tuple[float, int]
PRUNING_RATIOS = 0.5, 0.25
MAX_PRUNING_TRIALS = 12


def sweep_resolution_and_depth(
    model: Model,
    criterion: AccuracyCriterion,
    context: Context,
    latency: LatencyModel,
    max_ms: float = math.inf,
    spare: float = 0,
) -> list[list[Pass]]:
    """The passes for the fastest model that `criterion` accepts, and then for any runners-up.

    Those are worth pruning too, as one with more accuracy to spare may then end up the fastest.
    None that takes over `max_ms` is tried, and each must leave `spare` points of the budget. If
    none is accepted, the model only gets a new head.
    """
    original = model.vit.structure

    def cost(steps: Sequence[Pass]) -> Cost:
        shape = shape_after(original, steps)
        return predicted_ms(shape, latency, context.target), shape.macs(trimmed=True)

    def is_wanted(steps: Sequence[Pass]) -> bool:
        to_beat = best[-1] if is_prunable(original, steps) else best[0]
        return cost(steps) < min(cost(to_beat), (max_ms, 0))

    best: list[list[Pass]] = [UNCUT] * (1 + RUNNERS_UP)
    missed_by: dict[int, float] = {}
    for size, tokens in sizes_and_tokens(original):
        candidates = _candidates(original, size, tokens)
        if not (wanted := [each for each in candidates if is_wanted(candidates[each])]):
            continue
        deepest = max(depth for depth, _ in wanted)
        if min((missed_by[at] for at in missed_by if at <= deepest), default=0) > SKIP_AFTER_MISS:
            missed_by = {} if best[0] == UNCUT else missed_by
            continue
        trial = copy.deepcopy(model)
        for step in candidates[deepest, "pooled"][:-1]:
            step.apply(trial, context)
        columns = {each: shape_after(original, candidates[each]).features for each in wanted}
        form = "{}x{} px".format(*size) + " with merged tokens" * bool(tokens)
        if missed_by := _hopeless_by(trial, criterion, columns):
            log.info("At %s: %.1f points short, on few images.", form, min(missed_by.values()))
            continue
        features = _features_by_depth(trial, with_pseudo_labelled(criterion.images, model.card))
        for depth, readout in sorted(wanted, key=lambda each: cost(candidates[each])):
            if is_wanted(steps := candidates[depth, readout]):
                read = features[:, depth - 1, : columns[depth, readout]]
                excess = criterion.excess(criterion.held_out(read, model.card)) + spare
                missed_by[depth] = min(excess, missed_by.get(depth, excess))
                best = sorted([*best, steps], key=cost)[:-1] if excess <= 0 else best
        enough = [f"a depth of {at} is enough" for at in sorted(missed_by) if missed_by[at] <= 0]
        outcome = enough[0] if enough else f"{min(missed_by.values()):.1f} points short"
        log.info("At %s: %s.", form, outcome)
    return [best[0], *(steps for steps in best[1:] if is_prunable(original, steps))]


def predicted_ms(shape: ViTStructure, latency: LatencyModel, target: Target) -> float:
    """In INT8, if the target has that."""
    return latency.of(shape, shape.layer_names if "int8" in target.precisions else ())


def is_prunable(original: ViTStructure, steps: Sequence[Pass]) -> bool:
    return shape_after(original, steps).macs(True) <= PRUNE_BELOW * original.macs(True)


def shape_after(shape: ViTStructure, steps: Sequence[Pass]) -> ViTStructure:
    return reduce(lambda before, step: step.check(before).as_vit(), steps, shape)


def with_more_tokens(original: ViTStructure, steps: Sequence[Pass]) -> Iterator[list[Pass]]:
    """If they reduce tokens, the same steps with half as many removed, and then with none."""
    for at, step in enumerate(steps):
        if isinstance(step, ReduceTokens):
            before, after, shape = steps[:at], steps[at + 1 :], shape_after(original, steps[:at])
            keep = [(count + shape.patches) // 2 for count in step.counts(shape)]
            yield [*before, step.model_copy(update={"keep": keep}), *after]
            yield [*before, *after]


def sweep_sizes(
    model: Model, estimator: AccuracyEstimator, allowed: float
) -> dict[tuple[int, int], Estimate]:
    """For a CNN: what each size loses, up to the first that is safely within `allowed` points."""
    trial, tried = copy.deepcopy(model), {}
    for size in input_sizes(model):
        trial.card.preprocessing = model.card.preprocessing
        trial.resize(size)
        found = tried[size] = estimator.of_trial(trial)
        log.info(
            "At %dx%d px it loses about %.2f points (at most %.2f).", *size, found.drop, found.bound
        )
        if found.bound <= allowed:
            break
    return tried


def input_sizes(model: Model) -> list[tuple[int, int]]:
    """The swept sizes that it can run at, rising to its own."""
    own, sizes = model.card.preprocessing.size, []
    smaller = (
        Resize(scale=scale).image_size(model.network.structure) for scale in SWEPT_SCALES[:-1]
    )
    for size in dict.fromkeys(smaller):
        with suppress(InputError):
            model.network.check_size(size)
            sizes += [size] if size < own else []
    return [*sizes, own]


def fit_latency_model(model: Model, harness: Harness) -> LatencyModel:
    if harness.accuracy_only:
        log.info("With no %s to time, candidates are ranked by their work.", harness.target.name)
        return LatencyModel.unmeasured()
    space = search_space(model.vit.structure, harness.target.on_gpu, SWEPT_SCALES)
    unfactored = replace(space, ranks={})  # a sweep lowers no rank
    return LatencyModel.fitted(LatencySampler(model.card, harness).sample(unfactored))


def sizes_and_tokens(original: ViTStructure) -> list[tuple[tuple[int, int], tuple[int, ...]]]:
    """With the count of tokens after each block, unless all are kept."""
    found = []
    for scale, recipe in RESOLUTIONS:
        shape, tokens = resized(original, scale), list[int]()
        if recipe and shape.patches >= MIN_PATCHES_TO_MERGE and len(shape.blocks) > 1:
            [schedule] = (s for s in load_recipe(recipe).passes if isinstance(s, ReduceTokens))
            tokens = schedule.counts(shape)
        found.append((shape.image_size, tuple(tokens)))
    return list(dict.fromkeys(found))


def _candidates(
    original: ViTStructure, size: tuple[int, int], tokens: Sequence[int]
) -> dict[tuple[int, NewReadout], list[Pass]]:
    """By depth and readout."""
    found, blocks = {}, len(original.blocks)
    readouts: list[NewReadout] = ["tokens", "pooled"] if original.has_class_token else ["pooled"]
    for depth in range(1, blocks + 1):
        steps: list[Pass] = [Resize(size=size)]
        if depth < blocks:
            steps.append(DropBlocks(remove=list(range(depth, blocks))))
        if tokens:
            steps.append(ReduceTokens(keep=list(tokens[:depth])))
        for readout in readouts:
            found[depth, readout] = [*steps, FitHead(readout=readout)]
    return found


def _hopeless_by(
    model: Model, criterion: AccuracyCriterion, columns: dict[tuple[int, NewReadout], int]
) -> dict[int, float]:
    """By how much each depth misses on few images, if they show that all of them miss."""
    if (few := criterion.screening) is criterion:
        return {}
    features, missed_by = _features_by_depth(model, few.images), dict[int, float]()
    known = model.card.pseudo_labels
    own = {image: known[image] for image in few.images if image in known}
    card = model.card.model_copy(update={"pseudo_labels": own})
    for (depth, _), count in reversed(columns.items()):
        held_out = few.held_out(features[:, depth - 1, :count], card)
        if not few.is_hopeless(held_out):
            return {}
        missed_by[depth] = min(few.excess(held_out, 0), missed_by.get(depth, math.inf))
    return missed_by


def _features_by_depth(model: Model, images: Sequence[ImageFile]) -> Tensor:
    """(images, depth, features) of the pooled readout, which begins with the other one."""

    def read(pixels: Tensor) -> Tensor:
        blocks = model.vit.block_outputs(pixels)
        return torch.stack([model.vit.read_out(b, "pooled") for b in blocks], dim=1)

    return torch.stack(list(outputs(model, images, read, "Reading every depth")))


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
