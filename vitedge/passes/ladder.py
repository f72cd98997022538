"""The cheapest resolution, depth and token schedule at which a model still does the task.

One pass over the images at a rung gives the features after every block, so each depth then costs
only a linear fit.
"""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from vitedge.models.adapting import set_size, takes_size
from vitedge.models.model import Model
from vitedge.models.structure import ViTStructure
from vitedge.models.vit import ViT
from vitedge.models.wrapped import Wrapped
from vitedge.passes.base import Context, Pass, Structure
from vitedge.passes.drop_blocks import DropBlocks
from vitedge.passes.fit_head import FitHead, NewReadout
from vitedge.passes.reduce_tokens import ReduceTokens
from vitedge.passes.resize import Resize
from vitedge.passes.surgery import WEIGHT_LOAD_IN_TOKENS
from vitedge.progress import log
from vitedge.training.features import head_inputs, outputs
from vitedge.training.judging import Judge
from vitedge.training.ridge import solve

LATE_CUTS = [1.0, 1.0, 0.913, 0.913, 0.913, 0.73, 0.73, 0.607, 0.423, 0.24, 0.117]
EARLY_CUTS = [1.0, 0.852, 0.699, 0.546, 0.423, 0.301, 0.209, 0.209, 0.117, 0.117, 0.117]
# Each is a share of the model's side, and the tokens kept. They rise in cost.
RUNGS: list[tuple[float, list[float] | None]] = [
    *((side / 14, None) for side in (3, 4, 5, 6, 8)),
    (10 / 14, LATE_CUTS),
    (1, EARLY_CUTS),
    (12 / 14, LATE_CUTS),
    (1, LATE_CUTS),
    (1, None),
]
# With fewer, choosing tokens takes longer than it saves.
LEAST_PATCHES_TO_MERGE = 64
# A rung that misses by this many points speaks for the next one too.
HOPELESS = 5.0


@dataclass(frozen=True)
class _Candidate:
    steps: list[Pass]
    cost: int


def cost_of(structure: Structure) -> int:
    """Multiply-accumulates, and the loading of weights, which counts when tokens are few."""
    assert isinstance(structure, ViTStructure)
    widths = sum(4 * each.heads * each.head_width + 2 * each.mlp_width for each in structure.blocks)
    return structure.macs(trimmed=True) + WEIGHT_LOAD_IN_TOKENS * widths * structure.width


def climb(model: Model, judge: Judge, context: Context) -> list[Pass]:
    """The passes that make the cheapest model that `judge` accepts. `model` is not changed."""
    structure = model.network.structure
    assert isinstance(structure, ViTStructure)
    best = _Candidate([FitHead()], cost_of(structure))
    missed_by: dict[int, float] = {}
    for rung in _rungs(structure):
        candidates = _candidates(structure, rung, under=best.cost)
        if not candidates:
            continue
        depth = max(depth for depth, _ in candidates)
        if min((missed_by[at] for at in missed_by if at <= depth), default=0) > HOPELESS:
            missed_by = missed_by if best.cost < cost_of(structure) else {}
            continue
        trial = copy.deepcopy(model)
        for step in rung:
            step.apply(trial, context)
        features, missed_by = _features_by_depth(trial, judge, depth), {}
        for (depth, readout), candidate in candidates.items():
            columns = structure.model_copy(update={"readout": readout}).features
            held_out = solve(features[:, depth - 1, :columns], judge.examples).held_out
            excess = judge.excess(held_out)
            missed_by[depth] = min(excess, missed_by.get(depth, excess))
            if excess <= 0:
                best = candidate
                break
        side = "x".join(map(str, trial.card.preprocessing.size))
        merged = " with merged tokens" * (len(rung) > 1)
        outcome = f"{min(missed_by.values()):.1f} points short"
        outcome = f"a depth of {depth} is enough" if excess <= 0 else outcome
        log.info("At %s px%s: %s.", side, merged, outcome)
    return best.steps


def smallest_size(model: Model, judge: Judge) -> tuple[int, int]:
    """For a CNN: the smallest that `judge` accepts, or else the one that comes nearest."""
    assert isinstance(model.network, Wrapped)
    trial, own = copy.deepcopy(model), model.card.preprocessing
    missed_by: dict[tuple[int, int], float] = {}
    for scale in sorted({scale for scale, _ in RUNGS}):
        scaled = Resize(scale=float(scale)).check(model.network.structure)
        size = own.size if scale == 1 else scaled.image_size
        if size in missed_by or size > own.size or not takes_size(model.network, size):
            continue
        trial.card.preprocessing = own
        set_size(trial, size)
        held_out = solve(head_inputs(trial, judge.images), judge.examples).held_out
        missed_by[size] = judge.excess(held_out)
        log.info("At %dx%d px: top-1 %.1f%% on held-out images.", *size, judge.top1(held_out))
        if missed_by[size] <= 0:
            break
    return min(missed_by, key=missed_by.__getitem__)


def _rungs(structure: ViTStructure) -> list[list[Pass]]:
    rungs: list[list[Pass]] = []
    for scale, keep in RUNGS:
        resized = Resize(scale=float(scale)).check_vit(structure)
        rung: list[Pass] = [Resize(size=resized.image_size)]
        if keep and resized.patches >= LEAST_PATCHES_TO_MERGE and len(resized.blocks) > 1:
            rung.append(ReduceTokens(keep=ReduceTokens(keep=keep).counts(resized)))
        rungs += [rung] * (rung not in rungs)
    return rungs


def _candidates(
    structure: ViTStructure, rung: list[Pass], under: int
) -> dict[tuple[int, NewReadout], _Candidate]:
    """By depth and readout, the cheapest first."""
    found = {}
    blocks, (resize, *merging) = len(structure.blocks), rung
    readouts: list[NewReadout] = ["tokens", "pooled"] if structure.has_class_token else ["pooled"]
    for depth in range(1, blocks + 1):
        steps = [resize, *[DropBlocks(remove=list(range(depth, blocks)))] * (depth < blocks)]
        for step in merging:
            assert isinstance(step, ReduceTokens) and isinstance(step.keep, list)
            steps.append(ReduceTokens(keep=step.keep[:depth]))
        for readout in readouts:
            recipe: list[Pass] = [*steps, FitHead(readout=readout)]
            shape: Structure = structure
            for step in recipe:
                shape = step.check(shape)
            if cost_of(shape) < under:
                found[depth, readout] = _Candidate(recipe, cost_of(shape))
    return dict(sorted(found.items(), key=lambda item: item[1].cost))


def _features_by_depth(model: Model, judge: Judge, depth: int) -> Tensor:
    """(images, depth, features) of the pooled readout, which begins with the other one."""
    network = model.network
    assert isinstance(network, ViT)
    network.layers = network.layers[:depth]

    def read(pixels: Tensor) -> Tensor:
        stages = network.stages(pixels)
        return torch.stack([network.read_out(s.tokens, s.sizes, "pooled") for s in stages], dim=1)

    return torch.stack(list(outputs(model, judge.images, read, "Reading every depth")))
