"""Turning plans into recipes, and into quick trial models that share the original's layers."""

import copy
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TypeVar

from torch import nn

from vitedge.calibrate.statistics import Covariance
from vitedge.models.adapting import set_size
from vitedge.models.model import Model
from vitedge.models.structure import TokenReduction
from vitedge.models.vit import Block, ViT
from vitedge.passes import Context, Pass, surgery
from vitedge.passes.drop_blocks import DropBlocks
from vitedge.passes.prune_heads import PruneHeads
from vitedge.passes.prune_mlp import PruneMlp
from vitedge.passes.reduce_tokens import ReduceTokens
from vitedge.passes.resize import Resize
from vitedge.searching.memory import remembered
from vitedge.searching.plans import Plan, Slot, Space
from vitedge.searching.ranking import Rankings, rank

HEADS, MLP = PruneHeads(ratio=0.0), PruneMlp(ratio=0.0)
# Pruned layers are kept for this many plans' worth of blocks.
PLANS_KEPT = 2
Module = TypeVar("Module", bound=nn.Module)


class Variations:
    """`key` stands for the model and the images. The model is never changed."""

    def __init__(self, model: Model, space: Space, context: Context, key: object) -> None:
        assert isinstance(model.network, ViT)
        self._model, self.space, self.key = model, space, key
        self._blocks, self._context = model.network.blocks, context
        self._readers = [kind.reader(block) for kind in (HEADS, MLP) for block in self._blocks]
        self._pruned = lru_cache(2 * PLANS_KEPT * len(self._blocks))(self._prune)

    @cached_property
    def rankings(self) -> Rankings:
        def find() -> Rankings:
            weights = surgery.output_importances(
                self._model, self._readers, self._context, "layers"
            )
            return rank(self.space, self._readers, self._covariances, weights)

        return remembered("rankings", self.key, Rankings, find)

    def passes(self, plan: Plan) -> list[Pass]:
        """Tokens go before heads and units, whose repair then sees the tokens that will come."""
        kept = [index for index, slot in enumerate(plan.slots) if slot.heads]
        steps: list[Pass] = []
        if plan.size != self.space.whole.image_size:
            steps.append(Resize(size=plan.size))
        if gone := [index for index in range(len(plan.slots)) if index not in kept]:
            steps.append(DropBlocks(remove=gone))
        if plan.slots[-1].tokens < self.space.patches(plan.size):
            steps.append(token_schedule(plan))
        if any(heads := [self._heads_gone(index, plan.slots[index].heads) for index in kept]):
            steps.append(PruneHeads(remove=heads))
        if any(units := [self._units_gone(index, plan.slots[index].mlp) for index in kept]):
            steps.append(PruneMlp(remove=units))
        return steps

    def models(self, plans: Sequence[Plan]) -> list[Model]:
        """Where two plans agree on a block, their models hold the same one."""
        made: dict[tuple[int, Slot, bool], Block] = {}
        models = []
        for plan in plans:
            blocks = []
            for index, (before, after) in enumerate(self.space.flows(plan)):
                key = index, plan.slots[index], after < before
                if plan.slots[index].heads:
                    blocks.append(made[key] if key in made else self._block(*key))
                    made[key] = blocks[-1]
            models.append(with_blocks(self._model, blocks))
            if plan.size != self.space.whole.image_size:
                set_size(models[-1], plan.size)
        return models

    def model(self, plan: Plan) -> Model:
        return self.models([plan])[0]

    def forget(self) -> None:
        """Free the pruned layers of earlier trials."""
        self._pruned.cache_clear()

    @cached_property
    def _covariances(self) -> list[Covariance]:
        return surgery.input_covariances(self._model, self._readers, self._context, "layers")

    def _block(self, index: int, slot: Slot, cuts: bool) -> Block:
        whole, block = self._blocks[index], _shell(self._blocks[index])
        block.reduction = TokenReduction(method="merge", keep=slot.tokens) if cuts else None
        if slot.heads < whole.heads:
            thin = self._pruned(index, slot.heads, None)
            block.query, block.key, block.value = thin.query, thin.key, thin.value
            block.proj = thin.proj
        if slot.mlp < whole.fc1.out_features:
            thin = self._pruned(index, None, slot.mlp)
            block.fc1, block.fc2 = thin.fc1, thin.fc2
        return block

    def _prune(self, index: int, heads: int | None, mlp: int | None) -> Block:
        block = _shell(self._blocks[index])
        if heads:
            channels = surgery.channels_of(self._heads_gone(index, heads), block.head_width)
            HEADS.cut(block, channels, self._covariances[index])
        if mlp:
            channels = surgery.channels_of(self._units_gone(index, mlp), 1)
            MLP.cut(block, channels, self._covariances[len(self._blocks) + index])
        return block

    def _heads_gone(self, index: int, left: int) -> list[int]:
        return sorted(self.rankings.heads[index].order[: self.space.heads[index][0] - left])

    def _units_gone(self, index: int, left: int) -> list[int]:
        return sorted(self.rankings.mlps[index].order[: self.space.mlps[index][0] - left])


def token_schedule(plan: Plan) -> ReduceTokens:
    return ReduceTokens(keep=[slot.tokens for slot in plan.slots if slot.heads])


def with_blocks(model: Model, blocks: Sequence[Block]) -> Model:
    """A model whose parts may be swapped, but not changed, without harm to `model`."""
    assert isinstance(model.network, ViT)
    network = _shell(model.network)
    network.layers = nn.ModuleList(blocks)
    return Model(network, model.card.model_copy(update={"steps": list(model.card.steps)}))


def shallow_copy(model: Model) -> Model:
    assert isinstance(model.network, ViT)
    return with_blocks(model, [_shell(block) for block in model.network.blocks])


def _shell(module: Module) -> Module:
    shell = copy.copy(module)
    shell._modules, shell._parameters = dict(module._modules), dict(module._parameters)
    return shell
