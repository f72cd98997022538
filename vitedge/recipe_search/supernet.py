"""Turning subnets into recipes, and into quick trial models that share the original's layers."""

import copy
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TypeVar

from torch import nn

from vitedge.calibrate.statistics import Covariance
from vitedge.models.model import Model
from vitedge.models.structure import TokenReduction
from vitedge.models.vit import Block
from vitedge.passes import Context, Pass
from vitedge.passes.drop_blocks import DropBlocks
from vitedge.passes.prune_heads import PruneHeads
from vitedge.passes.prune_mlp import PruneMlp
from vitedge.passes.pruning import obs
from vitedge.passes.reduce_tokens import ReduceTokens
from vitedge.passes.resize import Resize
from vitedge.recipe_search.accuracy.ranking import Rankings, rank
from vitedge.recipe_search.space import BlockConfig, SearchSpace, Subnet
from vitedge.support.cache import cached

HEADS, MLP = PruneHeads(ratio=0.0), PruneMlp(ratio=0.0)
# Pruned layers are kept for this many subnets' worth of blocks.
SUBNETS_KEPT = 2
Module = TypeVar("Module", bound=nn.Module)


class Supernet:
    """`key` stands for the model and the images. The model is never changed."""

    def __init__(self, model: Model, space: SearchSpace, context: Context, key: object) -> None:
        self._model, self.space, self.key = model, space, key
        self._blocks, self._context = model.vit.blocks, context
        self._consumers = [kind.consumer(block) for kind in (HEADS, MLP) for block in self._blocks]
        self._pruned = lru_cache(2 * SUBNETS_KEPT * len(self._blocks))(self._prune)

    @cached_property
    def rankings(self) -> Rankings:
        def find() -> Rankings:
            weights = obs.output_importances(self._model, self._consumers, self._context, "layers")
            return rank(self.space, self._consumers, self._covariances, weights)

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
        self._pruned.cache_clear()

    @cached_property
    def _covariances(self) -> list[Covariance]:
        return obs.input_covariances(self._model, self._consumers, self._context, "layers")

    def _block(self, index: int, config: BlockConfig, cuts: bool) -> Block:
        original, block = self._blocks[index], _shallow(self._blocks[index])
        block.reduction = TokenReduction(method="merge", keep=config.tokens) if cuts else None
        if config.heads < original.heads:
            thin = self._pruned(index, config.heads, None)
            block.query, block.key, block.value = thin.query, thin.key, thin.value
            block.proj = thin.proj
        if config.mlp < original.fc1.out_features:
            thin = self._pruned(index, None, config.mlp)
            block.fc1, block.fc2 = thin.fc1, thin.fc2
        return block

    def _prune(self, index: int, heads: int | None, mlp: int | None) -> Block:
        block = _shallow(self._blocks[index])
        if heads:
            channels = obs.channels_of(self._heads_gone(index, heads), block.head_width)
            HEADS.cut(block, channels, self._covariances[index])
        if mlp:
            channels = obs.channels_of(self._units_gone(index, mlp), 1)
            MLP.cut(block, channels, self._covariances[len(self._blocks) + index])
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
