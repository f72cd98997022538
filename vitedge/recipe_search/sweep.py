"""The fastest resolution, depth and token schedule at which a model still does the task.

One pass over the images at a resolution gives the features after every block, so each depth then
costs only a linear fit.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.deploy.harness import Harness
from vitedge.deploy.targets import Target
from vitedge.models.model import Model
from vitedge.models.structure import ViTStructure
from vitedge.passes.base import Context, Pass
from vitedge.passes.cut import DropBlocks, ReduceTokens, Resize
from vitedge.passes.teach import FitHead, NewReadout
from vitedge.pipeline.recipe import load_recipe
from vitedge.recipe_search.criterion import AccuracyCriterion
from vitedge.recipe_search.estimator import AccuracyEstimator, Estimate
from vitedge.recipe_search.latency import LatencyModel, LatencySampler
from vitedge.recipe_search.space import resized, search_space
from vitedge.support.messages import InputError, log
from vitedge.training.features import outputs
from vitedge.training.linear_probe import with_pseudo_labelled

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
