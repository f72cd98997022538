"""What each block of a model has left."""

from collections.abc import Sequence
from typing import Any

from vitedge.measure.analysis_schema import BlockSummary
from vitedge.models.model import Model
from vitedge.passes.drop_blocks import DropBlocks


def block_summaries(model: Model, passes: Sequence[dict[str, Any]] = ()) -> list[BlockSummary]:
    """`passes` are the resolved ones that made it."""
    if not model.network.has_tokens:
        return []
    structure, blocks = model.network.structure, model.network.blocks
    counts, macs = structure.token_counts(), structure.block_macs(trimmed=True)
    return [
        BlockSummary(
            heads=block.heads,
            mlp_width=block.fc1.out_features,
            tokens_in=counts[index],
            tokens_out=counts[index + 1],
            origin=origin,
            parameters=sum(parameter.numel() for parameter in block.parameters()),
            gmacs=macs[index] / 1e9,
            ranks=dict(block.structure.ranks.items()),
        )
        for index, (block, origin) in enumerate(
            zip(blocks, _origins(len(blocks), passes), strict=True)
        )
    ]


def _origins(depth: int, passes: Sequence[dict[str, Any]]) -> list[int]:
    removals = [set(step[DropBlocks.name]["remove"]) for step in passes if DropBlocks.name in step]
    origins = list(range(depth + sum(map(len, removals))))
    for gone in removals:
        origins = [origin for place, origin in enumerate(origins) if place not in gone]
    return origins
