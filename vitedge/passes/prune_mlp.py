"""Removing hidden units from the MLPs."""

from typing import ClassVar

from torch import Tensor, nn

from vitedge.calibrate.statistics import Covariance
from vitedge.models.structure import Structure, ViTStructure
from vitedge.models.vit import with_rows
from vitedge.passes.pruning.base import AnyBlock, Pruning
from vitedge.passes.pruning.obs import TILE, others, without_inputs


class PruneMlp(Pruning):
    name: ClassVar[str] = "prune_mlp"
    what: ClassVar[str] = "MLP units"
    size_field: ClassVar[str] = "mlp_width"

    def consumer(self, block: AnyBlock) -> nn.Linear:
        return block.fc2

    def cut(self, block: AnyBlock, channels: Tensor, covariance: Covariance | None) -> None:
        block.fc1 = with_rows(block.fc1, others(channels, block.fc1.out_features))
        block.fc2 = without_inputs(block.fc2, channels, covariance)

    def tokens(self, structure: ViTStructure) -> list[int]:
        _, *counts, last = structure.token_counts()
        return [*counts, structure.last_tokens or last]

    def step(self, structure: Structure) -> int:
        widest = max(block.mlp_width for block in structure.blocks)
        return TILE if widest >= 16 * TILE else 1
