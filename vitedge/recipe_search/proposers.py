"""What enters the race: backbones at many sizes and depths, and narrower forms of a leader."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np

from vitedge.deploy.targets import Target
from vitedge.models.importers.weights import WeightsUnavailableError
from vitedge.models.model import Model
from vitedge.models.network import ViTStructure
from vitedge.models.wrapped import LEVELS
from vitedge.passes.base import Pass
from vitedge.passes.cut import DropBlocks, ReduceTokens, Resize
from vitedge.passes.prune import PruneHeads, PruneMlp, Pruning
from vitedge.passes.teach import NewReadout, Student, Teach
from vitedge.pipeline.build import check_model_and_recipe
from vitedge.pipeline.recipe import Recipe, load_recipe
from vitedge.recipe_search.estimator import Estimate
from vitedge.recipe_search.latency import Timer
from vitedge.recipe_search.race import Backbone, Candidate, Rung
from vitedge.support.messages import InputError, log
from vitedge.support.settings import read_yaml

AUTO, NONE = "auto", "none"
LIST_FILE = Path(__file__).with_name("students.yaml")
# A listed student is tried only if it takes at most this share of the model's work.
MAX_SHARE = 0.6
# Shares of a model's own side. The first that is tried of each backbone is the scout's.
SCALES = tuple(side / 16 for side in (*range(2, 15), 16))
SCOUT_SCALE = 0.5
# Below this share of its own side, a model that keeps its head is sure of too little.
MIN_KEPT_SCALE = 0.6
# The recipe whose token schedule is tried. With fewer patches, a smaller input does better.
SCHEDULE, MIN_PATCHES_TO_MERGE = "balanced", 144
# A segmenter is also tried with one cut, in its second block, that leaves this share.
IN_WINDOWS, WINDOWS_KEEP = ", merging in windows", 0.6
# The shares of a leader's MLP units and heads that go.
PRUNING_RATIOS = (0.25, 0.0), (0.5, 0.0), (0.5, 0.34), (0.75, 0.5)
# A guess at how errors grow as work shrinks, and how far off that is for half the side or depth.
ERRORS_BY_WORK, DOUBT = -0.5, 0.35
# Depth matters so much more than size that a guess is best made at the same one.
DEPTH_WEIGHT = 12
# Up to the first depth, pruning harms no more than any other way to save that work. Past the second
# it harms so much more that it is not worth its long trials.
HARMLESS_DEPTH, MAX_PRUNED_DEPTH = 3, 6
LOSS_BY_DIVERGENCE = 1.5
# From a drop to the points that are missing from a faultless score, and one more.
Errors = Callable[[float], float]


def check_students(given: Sequence[str]) -> None:
    if {AUTO, NONE} <= set(given):
        raise InputError("--student auto cannot go with --student none. Give one or the other.")
    if "" in given:
        raise InputError("--student is empty. Give auto, none, or the name of a model.")


def load_students(given: Sequence[str], teacher: Model, target: Target) -> list[Backbone]:
    """From the least work to the most."""
    most = MAX_SHARE * teacher.gmacs() if given and NONE not in given else 0
    listed = [each["model"] for each in read_yaml(LIST_FILE) if each["gmacs"] <= most]
    named, found = [x for x in given if x not in (AUTO, NONE)], dict[str, Backbone]()
    for name in dict.fromkeys([*named, *listed]):
        try:
            student = load_student(name, teacher, target)
            found.setdefault(student.model.card.source.sha256, student)
        except WeightsUnavailableError:
            log.warning("The student %s was skipped, as it could not be downloaded.", name)
        except InputError as error:
            if name in named:
                raise InputError(f"--student {name} cannot be used. {error}") from error
            log.info("The student %s was skipped. %s", name, error)
    return sorted(found.values(), key=lambda each: each.model.gmacs())


def load_student(name: str, teacher: Model, target: Target) -> Backbone:
    model, knows_classes = Student(model=name).load(teacher)
    check_model_and_recipe(model, Recipe(name), target)
    if any(block.reduction for block in model.network.structure.blocks):
        raise InputError("Its tokens are already reduced. Name the model before that.")
    return Backbone(model, Student(model=name, sha256=model.card.source.sha256), knows_classes)


def shapes_of(
    backbone: Backbone,
    timer: Timer,
    is_taught: bool,
    shallowest: float = 1,
    smallest: float = MIN_KEPT_SCALE,
) -> list[Candidate]:
    """`shallowest` is a share of the blocks. One that keeps its head has a `smallest` side too."""
    model, own = backbone.model, backbone.model.card.preprocessing.size
    sizes = [x for x in _input_sizes(model) if is_taught or x[0] >= smallest * own[0]]
    if backbone.is_vit:
        found = [
            x for size in sizes for x in _vit_shapes(backbone, size, timer, is_taught, shallowest)
        ]
    else:
        ends = [copy.deepcopy(model), model]
        ends[0].resize(sizes[0])
        areas, times = [math.prod(x) for x in (sizes[0], own)], timer.of_models(ends)
        per_pixel, found = model.gmacs() / areas[1], []
        for size in sizes:
            cuts, area = (Resize(size=size),) * (size != own), math.prod(size)
            costs = float(np.interp(area, areas, times)), per_pixel * area
            each = Candidate(_name(backbone, size), backbone, cuts, *costs, size, LEVELS)
            found.append(replace(each, is_taught=is_taught))
    side = SCOUT_SCALE * own[0] if is_taught else own[0]
    whole = (x for x in found if all(isinstance(step, Resize) for step in x.cuts))
    min(whole, key=lambda each: abs(each.size[0] - side)).is_scout = True
    # A head that is kept bears merging far better than a smaller input, so neither tells of both.
    for each in (x for x in found if x.size == own and not is_taught):
        each.is_scout = True
    return found


def narrower(leader: Candidate, timer: Timer, errors: Errors) -> Iterator[Candidate]:
    """Pruning weighs units by what the head makes of them, so one is fitted first."""
    # Their first rungs are untrained, even if the leader's last were not.
    start = leader.untrained or leader
    if start.depth > MAX_PRUNED_DEPTH or not start.estimate:
        return
    cuts = [*start.cuts, Teach(blocks=0, readout=start.readout)]
    shape, before = _shape_after(start.backbone, cuts), errors(start.drop)
    for units, heads in PRUNING_RATIOS:
        steps = PruneMlp(ratio=units), PruneHeads(ratio=heads)
        pruning = [step for step in steps if 0 < step.count(shape) <= step.most(shape)]
        if pruning:
            fewer = " and ".join(f"{step.ratio:.0%} fewer {step.what}" for step in pruning)
            name, passes = f"{start.name}, {fewer}", [*cuts, *pruning]
            each = _vit(name, start.backbone, passes, timer, start.readout)
            # The harm adds up from block to block.
            power = ERRORS_BY_WORK * max(start.depth / HARMLESS_DEPTH, 1)
            after = before * (each.gmacs / start.gmacs) ** power
            each.estimate = replace(start.estimate.moved(after - before), doubt=DOUBT * after)
            yield each


def guess_from(tried: Candidate, field: Sequence[Candidate], errors: Errors) -> None:
    """At the other shapes of its backbone, unless a nearer one has told more.

    Less work means more errors. But those that come of too few blocks stay at any size.
    """
    if tried.divergence and tried.estimate:
        _guess_by_divergence(tried.estimate, tried.divergence, tried.backbone, field)
    is_shape = tried.family or not tried.backbone.is_vit
    if tried.is_trained or not (is_shape and tried.estimate):
        return
    own, kind = errors(tried.drop), (tried.backbone, tried.is_taught, not tried.family)
    kin = [x for x in field if (x.backbone, x.is_taught, not x.family) == kind and x is not tried]
    at_other_depths = (
        x for x in kin if x.family and x.family == tried.family and x.answers is not None
    )
    by_size = min([own, *(errors(x.drop) for x in at_other_depths if not x.is_trained)])
    for each in (x for x in kin if x.rung == Rung.PROPOSED and not x.is_scout):
        depths = each.depth / tried.depth
        areas = each.gmacs / tried.gmacs / depths
        apart = abs(math.log2(areas)) / 2 + DEPTH_WEIGHT * abs(math.log2(depths))
        if apart <= each.apart:
            guess = own + by_size * (areas**ERRORS_BY_WORK - 1)
            guess *= (depths * min(depths, 1)) ** ERRORS_BY_WORK
            unsure = min(guess, by_size if depths == 1 else own) * min(apart, 1.5)
            each.apart, doubt = apart, DOUBT * (unsure + 0.2 * min(guess, own))
            each.estimate = replace(tried.estimate.moved(guess - own), doubt=doubt)


def _guess_by_divergence(
    known: Estimate, divergence: float, backbone: Backbone, field: Sequence[Candidate]
) -> None:
    """Cuts interact, so the loss grows faster than the sum of their divergences."""
    own = max(known.drop, known.error, 1e-9)
    for each in (x for x in field if x.rung == Rung.PROPOSED and x.backbone is backbone):
        ratio = (each.divergence or 0) / divergence
        if ratio and (apart := abs(math.log2(ratio))) <= each.apart:
            guess = own * ratio**LOSS_BY_DIVERGENCE
            error = known.error * math.sqrt(guess / own)  # as fewer answers change
            each.apart, doubt = apart, DOUBT * guess * min(apart, 1.5)
            bound = guess + known.margin * error
            each.estimate = replace(known, drop=guess, bound=bound, error=error, doubt=doubt)


def family_of(candidate: Candidate, field: Sequence[Candidate]) -> list[Candidate]:
    """By rising depth, up to twice its work."""
    own = candidate.backbone, candidate.family, candidate.is_taught
    kin = (x for x in field if (x.backbone, x.family, x.is_taught) == own and not x.is_float)
    return sorted((x for x in kin if x.gmacs < 2 * candidate.gmacs), key=lambda each: each.depth)


def read_class_token(candidate: Candidate, timer: Timer) -> None:
    """Training teaches it to gather the image, so the last block may skip all other tokens."""
    if candidate.family and candidate.backbone.model.vit.structure.has_class_token:
        before, after = (
            _vit("", candidate.backbone, candidate.cuts, timer, x)
            for x in (candidate.readout, "tokens")
        )
        candidate.milliseconds *= after.milliseconds / before.milliseconds
        candidate.readout, candidate.gmacs = after.readout, after.gmacs


def _vit(
    name: str, backbone: Backbone, cuts: Sequence[Pass], timer: Timer, readout: NewReadout | None
) -> Candidate:
    """With no `readout`, it keeps its head."""
    shape = _shape_after(backbone, cuts).with_readout(readout)
    # Where a share of the units will go is not known yet, so each block is taken to lose it.
    for step in (each for each in cuts if isinstance(each, Pruning)):
        part, left = "heads" if isinstance(step, PruneHeads) else "mlp_width", 1 - (step.ratio or 0)
        shape = shape.with_blocks(
            x.model_copy(update={part: math.ceil(left * getattr(x, part))}) for x in shape.blocks
        )
    costs = backbone.slowness * timer.of_shape(shape), shape.macs(trimmed=True) / 1e9
    each = Candidate(name, backbone, tuple(cuts), *costs, shape.image_size, len(shape.blocks))
    return replace(each, is_taught=bool(readout), readout=readout)


def _shape_after(backbone: Backbone, cuts: Sequence[Pass]) -> ViTStructure:
    return reduce(
        lambda shape, step: step.check(shape).as_vit(), cuts, backbone.model.vit.structure
    )


def _vit_shapes(
    backbone: Backbone, size: tuple[int, int], timer: Timer, is_taught: bool, shallowest: float
) -> Iterator[Candidate]:
    original = backbone.model.vit.structure
    resize, blocks = [Resize(size=size)] * (size != original.image_size), len(original.blocks)
    shape, schedules = _shape_after(backbone, resize), {"": list[int]()}
    # With a new head, a still smaller input does as well as merging, and bears INT8 better.
    if shape.patches >= MIN_PATCHES_TO_MERGE and blocks > 1 and not (is_taught and resize):
        [step] = (each for each in load_recipe(SCHEDULE).passes if isinstance(each, ReduceTokens))
        schedules[", merging tokens"] = step.counts(shape)
        if shape.cells > 1:
            kept = round(WINDOWS_KEEP * shape.patches)
            schedules[IN_WINDOWS] = [shape.patches] + [kept] * (blocks - 1)
    for merging, counts in schedules.items():
        for depth in range(max(math.ceil(shallowest * blocks), 1), blocks + 1):
            if counts and (depth == 1 or counts[depth - 2] == shape.patches):
                continue
            cuts: list[Pass] = [*resize]
            cuts += [DropBlocks(remove=list(range(depth, blocks)))] if depth < blocks else []
            method = "windows" if merging == IN_WINDOWS else "merge"
            cuts += [ReduceTokens(method=method, keep=counts[:depth])] if counts else []
            shallower = f" and {depth} of its blocks" * (depth < blocks)
            name = _name(backbone, size) + shallower + merging
            # Untrained, the class token gathers the image only in the last block.
            readout: NewReadout = (
                "tokens" if original.has_class_token and depth == blocks else "pooled"
            )
            each = _vit(name, backbone, cuts, timer, readout if is_taught else None)
            each.family = size, merging
            yield each


def _input_sizes(model: Model) -> list[tuple[int, int]]:
    """Those that it can run at, rising to its own."""
    own, sizes = model.card.preprocessing.size, []
    for size in dict.fromkeys(Resize(scale=x).image_size(model.network.structure) for x in SCALES):
        with suppress(InputError):
            model.network.check_size(size)
            sizes += [size] if size < own else []
    return [*sizes, own]


def _name(backbone: Backbone, size: tuple[int, int]) -> str:
    return "{} at {}x{} px".format(backbone.model.card.source.name, *size)
