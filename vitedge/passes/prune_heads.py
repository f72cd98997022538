"""Removing attention heads."""

from typing import ClassVar

from torch import Tensor, nn

from vitedge.calibrate.statistics import Covariance
from vitedge.models.structure import ViTStructure
from vitedge.models.vit import Block
from vitedge.passes.pruning import Pruning
from vitedge.passes.surgery import without_inputs, without_outputs


class PruneHeads(Pruning):
    name: ClassVar[str] = "prune_heads"
    what: ClassVar[str] = "heads"
    size_field: ClassVar[str] = "heads"

    def reader(self, block: Block) -> nn.Linear:
        return block.proj

    def cut(self, block: Block, channels: Tensor, covariance: Covariance | None) -> None:
        block.query = without_outputs(block.query, channels)
        block.key = without_outputs(block.key, channels)
        block.value = without_outputs(block.value, channels)
        block.proj = without_inputs(block.proj, channels, covariance)

    def tokens(self, structure: ViTStructure) -> list[int]:
        *counts, last, _ = structure.token_counts()
        # The last block still computes keys and values, half of its weights, for every token.
        return [*counts, last // 2 if structure.last_tokens else last]
