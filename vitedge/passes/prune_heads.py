"""Removing attention heads."""

from typing import ClassVar

from torch import Tensor, nn

from vitedge.calibrate.statistics import Covariance
from vitedge.models.structure import ViTStructure
from vitedge.passes.pruning.base import AnyBlock, Pruning
from vitedge.passes.pruning.obs import others, without_inputs


class PruneHeads(Pruning):
    name: ClassVar[str] = "prune_heads"
    what: ClassVar[str] = "heads"
    size_field: ClassVar[str] = "heads"

    def consumer(self, block: AnyBlock) -> nn.Linear:
        return block.proj

    def cut(self, block: AnyBlock, channels: Tensor, covariance: Covariance | None) -> None:
        block.keep_head_channels(others(channels, block.proj.in_features))
        block.proj = without_inputs(block.proj, channels, covariance)

    def tokens(self, structure: ViTStructure) -> list[int]:
        *counts, last, _ = structure.token_counts()
        # The last block still computes keys and values, half of its weights, for every token.
        return [*counts, last // 2 if structure.last_tokens else last]
