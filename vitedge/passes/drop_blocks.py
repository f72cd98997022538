"""Removing whole blocks."""

from typing import ClassVar, Self

import torch
from pydantic import model_validator
from torch import nn

from vitedge.models.model import Model
from vitedge.models.structure import Structure, ViTStructure
from vitedge.passes.base import Context, Index, Pass, Ratio, require_vit
from vitedge.support.errors import InputError

TRIAL_IMAGES = 16


class DropBlocks(Pass):
    """`ratio` drops that share, those missed least. `remove` names blocks, from 0."""

    name: ClassVar[str] = "drop_blocks"
    only_reshapes: ClassVar[bool] = True
    ratio: Ratio | None = None
    remove: list[Index] | None = None

    @model_validator(mode="after")
    def _says_which(self) -> Self:
        if self.ratio is None and self.remove is None:
            raise ValueError("give `ratio`, such as 0.25, or `remove`, such as [10, 11]")
        return self

    def check(self, structure: Structure) -> ViTStructure:
        structure = require_vit(structure)
        depth = len(structure.blocks)
        if any(block.reduction for block in structure.blocks):
            raise InputError(
                "the tokens are already reduced. Put `drop_blocks` before `reduce_tokens`."
            )
        gone = set(range(self._count(depth)) if self.remove is None else self.remove)
        if max(gone, default=0) >= depth:
            raise InputError(f"there is no block {max(gone)}. Name blocks from 0 to {depth - 1}.")
        if len(gone) == depth:
            raise InputError(f"that would drop all {depth} blocks. Drop fewer.")
        blocks = tuple(block for at, block in enumerate(structure.blocks) if at not in gone)
        return structure.model_copy(update={"blocks": blocks})

    def apply(self, model: Model, context: Context) -> list[Pass]:
        blocks, gone = model.vit.blocks, self.remove
        if gone is None:
            count = self._count(len(blocks))
            gone = _by_rising_divergence(model, context)[:count] if count else []
        model.vit.layers = nn.ModuleList(block for at, block in enumerate(blocks) if at not in gone)
        return [self.model_copy(update={"remove": sorted(set(gone))})]

    def _count(self, depth: int) -> int:
        return round(depth * (self.ratio or 0))


@torch.no_grad()
def _by_rising_divergence(model: Model, context: Context) -> list[int]:
    """Blocks in order of how far the answers move when each alone is left out."""
    network, blocks = model.vit, model.vit.blocks
    totals = torch.zeros(len(blocks))
    for pixels in context.images.batches(TRIAL_IMAGES, model.card.preprocessing, "Ranking blocks"):
        network.layers = nn.ModuleList(blocks)
        reference = network(pixels)
        for index in range(len(blocks)):
            network.layers = nn.ModuleList(blocks[:index] + blocks[index + 1 :])
            totals[index] += model.card.output.divergence(reference, network(pixels)).sum()
    return totals.argsort(stable=True).tolist()
