"""Folding into a model's first convolution whatever it needs done to each RGB pixel."""

from typing import Any

import torch
from torch import Tensor, nn

from vitedge.runtime.inputs.images import LUMA_SHARES

LUMA = torch.tensor([LUMA_SHARES])


def first_convolution(module: nn.Module) -> nn.Conv2d | None:
    return next((each for each in module.modules() if isinstance(each, nn.Conv2d)), None)


def fold_colours(module: nn.Module, matrix: Tensor, offset: Tensor | None = None) -> None:
    """It took `matrix @ pixel + offset`, and now takes the pixel. An offset is wrong in padding."""
    first = first_convolution(module)
    assert first
    weight = first.weight.data
    if offset is not None:
        bias = weight.sum((2, 3)) @ offset + (0 if first.bias is None else first.bias.data)
        first.bias = nn.Parameter(bias, requires_grad=False)
    folded = (weight[:, :, None] * matrix[None, :, :, None, None]).sum(1)
    first.weight, first.in_channels = nn.Parameter(folded, requires_grad=False), 3
    part: Any
    for part in (*module.modules(), getattr(module, "config", None)):
        for name in ("num_channels", "in_chans"):
            if getattr(part, name, None) == 1:
                setattr(part, name, 3)
