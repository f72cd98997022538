"""A search's measurements of the model and of the target, and the trial models that they use."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import TypeVar

import numpy as np
from torch import nn

from vitedge.data.folders import ImageFile
from vitedge.models.model import Model
from vitedge.models.network import TokenReduction
from vitedge.models.vit import Block
from vitedge.passes import low_rank, prune
from vitedge.passes.base import Context, Pass
from vitedge.passes.calibration import Covariance
from vitedge.passes.cut import DropBlocks, ReduceTokens, Resize
from vitedge.passes.low_rank import LowRank
from vitedge.passes.prune import PruneHeads, PruneMlp
from vitedge.pipeline.build import context_for
from vitedge.recipe_search.context import SearchContext
from vitedge.recipe_search.estimator import Estimate, steady_divergences, trial_logits
from vitedge.recipe_search.latency import LatencyModel, LatencySampler
from vitedge.recipe_search.pareto import BudgetBisection, ParetoSolver
from vitedge.recipe_search.space import (
    BlockConfig,
    Rankings,
    SearchSpace,
    Subnet,
    measure_table,
    rank,
    refine,
    search_space,
)
from vitedge.support.cache import cached

HEADS, MLP = PruneHeads(ratio=0.0), PruneMlp(ratio=0.0)
ATTENTION_LAYERS = "qkv_basis", "query", "key", "value", "proj"
MLP_LAYERS = "fc1_basis", "fc1", "fc2", "fc2_basis"
# Pruned layers are kept for this many subnets' worth of blocks.
SUBNETS_KEPT = 2
Module = TypeVar("Module", bound=nn.Module)
# A sample of the very shape that is wanted counts for this many others.
NEAR_SAMPLE_WEIGHT = 4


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
            steps.append(token_schedule(subnet))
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

    def free_trials(self) -> None:
        """Free the pruned layers of earlier trials."""
        self._reduced.cache_clear()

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


def token_schedule(subnet: Subnet) -> ReduceTokens:
    return ReduceTokens(keep=[config.tokens for config in subnet.blocks if config.heads])


def with_blocks(model: Model, blocks: Sequence[Block]) -> Model:
    """A model whose parts may be swapped, but not changed, without affecting `model`."""
    network = _shallow(model.vit)
    network.layers = nn.ModuleList(blocks)
    return Model(network, model.card.model_copy(update={"steps": list(model.card.steps)}))


def shallow_copy(model: Model) -> Model:
    return with_blocks(model, [_shallow(block) for block in model.vit.blocks])


def _shallow(module: Module) -> Module:
    shell = copy.copy(module)
    shell._modules, shell._parameters = dict(module._modules), dict(module._parameters)
    return shell


class Profiler:
    """Making one times the samples, and tries each choice alone."""

    def __init__(self, search: SearchContext) -> None:
        start, target = search.start, search.harness.target
        original = start.model.vit.structure
        self._search, space = search, search_space(original, target.on_gpu)
        self.key = search.key, search.counts, [step.record() for step in start.steps], space
        self._sampler = LatencySampler(start.model.card, search.harness)
        latency = LatencyModel.fitted(self._sampler.sample(space))
        gains = latency.of(original, original.layer_names) < latency.of(original, ())
        ranking = search.recipe(search.counts.ranking)
        context = context_for(search.problem, start.model, ranking)
        self.supernet = Supernet(start.model, space, context, self.key)
        # From the end, as the images that fitted a repair would flatter it.
        self._images = context.images.order[: start.fitting][::-1][: 2 * search.counts.sensitivity]
        measure = partial(self._added, self._images[::2])
        first = measure_table(space, self.supernet.rankings, measure)
        self.solver = ParetoSolver(first, latency, gains and "int8" in target.precisions)

    def refine(self, subnet: Subnet, with_trials: bool) -> None:
        """Refine the sensitivities and the latency model around a subnet that is about right."""
        known = self.solver
        measure = partial(self._added, self._images[1::2] or self._images)
        closer = refine(known.table, subnet, measure) if with_trials else known.table
        shape = self.supernet.space.structure(subnet)
        shape = self._sampler.in_int8(shape) if known.in_int8 else shape
        samples = self._sampler.time([shape], NEAR_SAMPLE_WEIGHT)
        self.solver = ParetoSolver(closer, LatencyModel.fitted(samples), known.in_int8)

    def bisection(
        self, stage: object = None, trial: Callable[[Subnet], Model] | None = None
    ) -> BudgetBisection:
        """`trial` makes a subnet's model in some other way, which `stage` names."""
        start, constraints = self._search.start, self._search.constraints
        make, judge = trial or self.supernet.model, start.estimator.of_trial

        def estimate(subnet: Subnet) -> Estimate:
            budget = constraints if start.estimator.last_steps else None
            inputs = self.key, stage, subnet, budget, start.estimator.key
            return cached("estimate", inputs, Estimate, lambda: judge(make(subnet)))

        return BudgetBisection(constraints, estimate, self._search.has_time, start.floor)

    def _added(
        self, images: Sequence[ImageFile], centre: Subnet, subnets: Sequence[Subnet]
    ) -> np.ndarray:
        def measure() -> list[list[float]]:
            models = self.supernet.models([self.supernet.space.full_subnet, centre, *subnets])
            [original] = trial_logits(models[:1], images, "Reading the original")
            logits = trial_logits(models[1:], images, f"Trying {len(subnets)} changes")
            first, *rest = steady_divergences(models[0].card.task, original, logits)
            return [(each - first).tolist() for each in rest]

        inputs = self.key, [image.digest for image in images], centre, subnets
        return np.array(cached("trials", inputs, list[list[float]], measure))
