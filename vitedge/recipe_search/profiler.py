"""The solver as a proposer: it tries each change to a ViT, and proposes the best sums of them."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from vitedge.data.folders import ImageFile
from vitedge.models.model import Model
from vitedge.models.network import TokenReduction
from vitedge.models.vit import Block, ViT
from vitedge.passes import low_rank, prune
from vitedge.passes.base import Context, Pass
from vitedge.passes.calibration import Calibration, Covariance
from vitedge.passes.cut import DropBlocks, ReduceTokens, Resize
from vitedge.passes.low_rank import LowRank
from vitedge.passes.prune import PruneHeads, PruneMlp
from vitedge.passes.quantize import Quantize
from vitedge.pipeline.build import context_for
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.latency import Timer
from vitedge.recipe_search.pareto import ParetoPoint, ParetoSolver
from vitedge.recipe_search.race import Candidate
from vitedge.recipe_search.space import (
    BlockConfig,
    Rankings,
    SearchSpace,
    Subnet,
    measure_table,
    rank,
    refine,
    search_space,
    single_changes,
)
from vitedge.support.cache import cached
from vitedge.tasks.task import Task
from vitedge.training.distributed import best_device
from vitedge.training.features import outputs
from vitedge.training.problem import Problem

HEADS, MLP = PruneHeads(ratio=0.0), PruneMlp(ratio=0.0)
ATTENTION_LAYERS = "qkv_basis", "query", "key", "value", "proj"
MLP_LAYERS = "fc1_basis", "fc1", "fc2", "fc2_basis"
# Pruned layers are kept for this many subnets' worth of blocks.
SUBNETS_KEPT = 2
Module = TypeVar("Module", bound=nn.Module)
# In passes of the whole model over one image, and the share of the work left that they may take.
RANKING_COST, TRIAL_COST, SHARE_OF_WORK = 10, 0.55, 0.5
MIN_RANKING, MIN_TRIED, MAX_TRIED = 16, 4, 64
# Only a first guess, which the race then corrects.
DIVERGENCE_PER_POINT = 0.012
# Each that is proposed is faster than the last by this share.
SPACING = 0.03
# Below this divergence, a layer's own figure is too uncertain to keep it in float for.
NEGLIGIBLE = 1e-3


class Supernet:
    """`key` stands for the model and the images. The model is never changed."""

    def __init__(self, model: Model, space: SearchSpace, context: Context, key: object) -> None:
        self._model, self.space, self.key = model, space, key
        self._blocks, self._context = model.vit.blocks, context
        self._consumers = [kind.consumer(block) for kind in (HEADS, MLP) for block in self._blocks]
        self._reduced = lru_cache(2 * SUBNETS_KEPT * len(self._blocks))(self._reduce)

    @cached_property
    def rankings(self) -> Rankings:
        def find() -> Rankings:
            weights = prune.output_importances(
                self._model, self._consumers, self._context, "layers"
            )
            ranks = low_rank.rank_divergences(self._model, self._rank_covariances, self._context)
            return rank(self.space, self._consumers, self._covariances, weights, ranks)

        return cached("rankings", self.key, Rankings, find)

    def passes(self, subnet: Subnet) -> list[Pass]:
        """Tokens go before heads and units, whose repair then sees the tokens that will come."""
        kept = [index for index, config in enumerate(subnet.blocks) if config.heads]
        steps: list[Pass] = []
        if subnet.size != self.space.original.image_size:
            steps.append(Resize(size=subnet.size))
        if gone := [index for index in range(len(subnet.blocks)) if index not in kept]:
            steps.append(DropBlocks(remove=gone))
        if subnet.blocks[-1].tokens < self.space.patches(subnet.size):
            steps.append(ReduceTokens(keep=[subnet.blocks[index].tokens for index in kept]))
        if any(heads := [self._heads_gone(index, subnet.blocks[index].heads) for index in kept]):
            steps.append(PruneHeads(remove=heads))
        if any(units := [self._units_gone(index, subnet.blocks[index].mlp) for index in kept]):
            steps.append(PruneMlp(remove=units))
        if any(ranks := [subnet.blocks[index].ranks for index in kept]):
            steps.append(LowRank(ranks=ranks))
        return steps

    def models(self, subnets: Sequence[Subnet]) -> list[Model]:
        """Where two subnets agree on a block, their models hold the same one."""
        made: dict[tuple[int, BlockConfig, bool], Block] = {}
        models = []
        for subnet in subnets:
            blocks = []
            for index, (before, after) in enumerate(self.space.flows(subnet)):
                key = index, subnet.blocks[index], after < before
                if subnet.blocks[index].heads:
                    blocks.append(made[key] if key in made else self._block(*key))
                    made[key] = blocks[-1]
            models.append(with_blocks(self._model, blocks))
            if subnet.size != self.space.original.image_size:
                models[-1].resize(subnet.size)
        return models

    def model(self, subnet: Subnet) -> Model:
        return self.models([subnet])[0]

    def added(
        self, images: Sequence[ImageFile], centre: Subnet, subnets: Sequence[Subnet]
    ) -> np.ndarray:
        """The divergence that each subnet adds to the centre's, on each image."""

        def measure() -> list[list[float]]:
            models = self.models([self.space.full_subnet, centre, *subnets])
            [original] = trial_logits(models[:1], images, "Reading the original")
            logits = trial_logits(models[1:], images, f"Trying {len(subnets)} changes")
            first, *rest = steady_divergences(models[0].card.task, original, logits)
            return [(each - first).tolist() for each in rest]

        inputs = self.key, [image.digest for image in images], centre, subnets
        return np.array(cached("trials", inputs, list[list[float]], measure))

    @cached_property
    def _covariances(self) -> list[Covariance]:
        return prune.input_covariances(self._model, self._consumers, self._context, "layers")

    @cached_property
    def _rank_covariances(self) -> dict[low_rank.Place, Covariance]:
        return low_rank.layer_covariances(self._model, self.space.ranks, self._context)

    def _block(self, index: int, config: BlockConfig, cuts: bool) -> Block:
        """Its two halves are made apart, as many trials change only one."""
        whole, block = self.space.full_subnet.blocks[index], _shallow(self._blocks[index])
        block.reduction = TokenReduction(method="merge", keep=config.tokens) if cuts else None
        halves = {
            ATTENTION_LAYERS: replace(whole, heads=config.heads, qkv=config.qkv),
            MLP_LAYERS: replace(whole, mlp=config.mlp, fc1=config.fc1, fc2=config.fc2),
        }
        for names, half in halves.items():
            for name in names if half != whole else ():
                setattr(block, name, getattr(self._reduced(index, half), name))
        return block

    def _reduce(self, index: int, config: BlockConfig) -> Block:
        block = _shallow(self._blocks[index])
        if gone := self._heads_gone(index, config.heads):
            HEADS.cut(block, prune.channels_of(gone, block.head_width), self._covariances[index])
        if gone := self._units_gone(index, config.mlp):
            MLP.cut(block, prune.channels_of(gone, 1), self._covariances[len(self._blocks) + index])
        for name, kept in config.ranks.items():
            low_rank.factor(block, name, kept, self._rank_covariances[index, name])
        return block

    def _heads_gone(self, index: int, left: int) -> list[int]:
        return sorted(self.rankings.heads[index].order[: self.space.heads[index][0] - left])

    def _units_gone(self, index: int, left: int) -> list[int]:
        return sorted(self.rankings.mlps[index].order[: self.space.mlps[index][0] - left])


def with_blocks(model: Model, blocks: Sequence[Block]) -> Model:
    """A model whose parts may be swapped, but not changed, without affecting `model`."""
    network = _shallow(model.vit)
    network.layers = nn.ModuleList(blocks)
    return Model(network, model.card.model_copy(update={"steps": list(model.card.steps)}))


def _shallow(module: Module) -> Module:
    shell = copy.copy(module)
    shell._modules, shell._parameters = dict(module._modules), dict(module._parameters)
    return shell


def solved_candidates(
    whole: Candidate,
    problem: Problem,
    timer: Timer,
    key: object,
    allowed: float,
    gmacs: float,
    fitting: int,
) -> list[Candidate]:
    """The `whole` backbone's Pareto front, which is at its best near a loss of `allowed` points.

    Finding it takes a share of `gmacs`, and only the first `fitting` images fit its repairs.
    """
    model, assumed = whole.backbone.model, whole.estimate
    space = search_space(model.vit.structure, problem.target.on_gpu)
    trials = TRIAL_COST * len(single_changes(space))
    least = whole.gmacs * (RANKING_COST * MIN_RANKING + trials * MIN_TRIED) / SHARE_OF_WORK
    if not assumed or gmacs < least:
        return []

    def affordable() -> tuple[int, int]:
        passes = SHARE_OF_WORK * min(gmacs / whole.gmacs, 1e6)
        ranking = np.clip(passes / 3 / RANKING_COST, MIN_RANKING, Calibration().pruning_images)
        return int(ranking), int(np.clip(passes / 3 / trials, MIN_TRIED, MAX_TRIED))

    # Cached, so that a stopped search goes on with the same numbers of images.
    ranking, tried = cached("counts", key, tuple[int, int], affordable)
    ranking = min(ranking, fitting)
    context = context_for(
        problem, model, Recipe("ranking", (), Calibration(pruning_images=ranking))
    )
    supernet = Supernet(model, space, context, (key, ranking))
    # The last ones only choose. Those that fitted a repair would flatter it.
    images = context.images.order[::-1][: 2 * tried]
    table = measure_table(space, supernet.rankings, partial(supernet.added, images[::2]))
    latency, room = timer.model, max(allowed - assumed.bound, allowed / 10)
    in_int8 = timer.has_int8 and sum(latency.saved_by_int8(space.original).values()) > 0

    def distance(point: ParetoPoint) -> float:
        if limit := problem.constraints.max_latency:
            share = point.milliseconds / limit
        else:
            share = point.divergence / DIVERGENCE_PER_POINT / room
        return float(abs(np.log(share + 1e-9)))

    near = min(ParetoSolver(table, latency, in_int8).front(SPACING), key=distance)
    table = refine(table, near.subnet, partial(supernet.added, images[1::2] or images))
    found = []
    for point in ParetoSolver(table, latency, in_int8).front(SPACING)[1:]:
        shape, points = space.structure(point.subnet), point.divergence / DIVERGENCE_PER_POINT
        # A layer stays in float if rounding it loses more than the time saved is worth.
        limits = {
            name: max(point.multiplier * saved, NEGLIGIBLE) if saved > 0 else 0.0
            for name, saved in latency.saved_by_int8(shape).items()
        }
        gmacs = shape.macs(trimmed=True) / 1e9
        name = f"{model.card.source.name}, cut to {gmacs / whole.gmacs:.0%} of its work"
        facts = point.milliseconds, gmacs, shape.image_size, len(shape.blocks)
        each = Candidate(name, whole.backbone, tuple(supernet.passes(point.subnet)), *facts)
        each.rounding, each.divergence = Quantize(mode="auto", float_above=limits), point.divergence
        each.shortcut = partial(supernet.model, point.subnet)
        each.estimate = replace(assumed.moved(points), doubt=0.6 * points)
        found.append(each)
    return found


def trial_logits(models: Sequence[Model], images: Sequence[ImageFile], description: str) -> Tensor:
    """(models, images, classes). Each model starts where it parts from the first of its size."""
    found: dict[int, Tensor] = {}
    for preprocessing in dict.fromkeys(model.card.preprocessing for model in models):
        places = [at for at, each in enumerate(models) if each.card.preprocessing == preprocessing]
        networks = nn.ModuleList(models[at].vit for at in places).to(best_device())
        run = partial(_logits, [models[at].vit for at in places])
        rows = torch.stack([*outputs(models[places[0]], images, run, description, False)], dim=1)
        found |= zip(places, rows, strict=True)
        networks.cpu()
    return torch.stack([found[at] for at in range(len(models))])


def _logits(networks: Sequence[ViT], pixels: Tensor) -> Tensor:
    start: tuple[Tensor, Tensor | None] = networks[0].embedded(pixels), None
    shared: dict[tuple[Block, ...], tuple[Tensor, Tensor | None]] = {}
    found = []
    for network in networks:
        flow, blocks = start, tuple(network.blocks)
        for depth, block in enumerate(blocks[:-1], start=1):
            flow = shared.get(blocks[:depth]) or block(*flow)
            if network is networks[0]:
                shared[blocks[:depth]] = flow
        tokens, sizes = blocks[-1](*flow, network.last_tokens)
        with torch.autocast(pixels.device.type, enabled=False):
            found.append(network.logits(network.read_out(network.features_of(tokens, sizes))))
    return torch.stack(found, dim=1)


def steady_divergences(task: Task, original: Tensor, logits: Tensor) -> Tensor:
    """(models, images), on the scale of the KL divergence, but with far less noise.

    One image near a decision boundary can be most of a divergence, so each is blended with the
    squared error of the logits, which no image dominates.
    """
    exact = torch.stack([task.divergence(original, each) for each in logits]).clamp(min=0)
    blended = (exact * task.squared_errors(original, logits)).sqrt()
    ratios = exact.sum(1) / blended.sum(1)
    return blended * ratios.nanmedian().nan_to_num(1, 1)
