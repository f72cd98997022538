"""What a ViT has learned before its first block: positions, and patch filters."""

import torch
from torch import Tensor
from torch.nn import functional

from vitedge.measure.inspection_schema import PositionSimilarity
from vitedge.models.vit import ViT

ANCHORS_A_SIDE = 7
COMPONENTS = 28


def position_similarity(network: ViT) -> list[PositionSimilarity]:
    """For patches that are spread evenly over the grid, row by row."""
    grid = network.structure.grid
    directions = functional.normalize(network.positions, dim=1).reshape(*grid, -1)
    spaced = (torch.linspace(0, side - 1, min(side, ANCHORS_A_SIDE)) for side in grid)
    rows, columns = (places.round().int().tolist() for places in spaced)
    return [
        PositionSimilarity(
            row=row,
            column=column,
            cosines=(directions @ directions[row, column]).double().round(decimals=3).tolist(),
        )
        for row in rows
        for column in columns
    ]


def filter_components(network: ViT) -> tuple[Tensor, list[float]]:
    """The leading ones as (components, 3, patch, patch), and each one's share of the variance."""
    filters, patch = network.embed.weight, network.structure.patch_size
    _, spreads, components = torch.linalg.svd(filters - filters.mean(0), full_matrices=False)
    shares = functional.normalize(spreads.square(), p=1, dim=0)
    return components[:COMPONENTS].reshape(-1, 3, patch, patch), shares[:COMPONENTS].tolist()
