"""The layers of a user's own head, between a ViT's readout and its last linear layer."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.models.structure import NeckLayer

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "hardswish": functional.hardswish,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "unit": functional.normalize,
}


class NeckModule(nn.Module):
    """It is no `nn.Linear`, so the passes leave it in float. It reads one row for each image."""

    def __init__(self, shape: NeckLayer, inputs: int) -> None:
        super().__init__()
        self.shape = shape
        if shape.kind in ("linear", "norm"):
            size = (shape.width, inputs) if shape.kind == "linear" else (shape.width,)
            self.weight = nn.Parameter(torch.zeros(size))
            self.bias = nn.Parameter(torch.zeros(shape.width))

    def forward(self, values: Tensor) -> Tensor:
        kind, constant = self.shape.kind, self.shape.constant
        if kind == "linear":
            return functional.linear(values, self.weight, self.bias)
        if kind == "norm":
            return functional.layer_norm(values, self.bias.shape, self.weight, self.bias, constant)
        if kind == "leaky_relu":
            return functional.leaky_relu(values, constant)
        return ACTIVATIONS[kind](values)


def build_neck(shapes: Sequence[NeckLayer], inputs: int) -> nn.Sequential:
    widths = [inputs, *(shape.width for shape in shapes)]
    return nn.Sequential(*map(NeckModule, shapes, widths))
