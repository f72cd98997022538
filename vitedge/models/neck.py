"""What may lie between a ViT's tokens and its last linear layer: a pool, or a user's layers."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.models.structure import NeckLayer, PoolStructure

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


class AttentionPool(nn.Module):
    """SigLIP's multihead attention pooling (Zhai et al., 2022), whose one query is a constant.

    So the keys fold into `scorers`, and only each head's mean of the tokens needs projecting.
    """

    def __init__(self, shape: PoolStructure, width: int, eps: float, activation: nn.Module) -> None:
        super().__init__()

        def linear(inputs: int, outputs: int) -> NeckModule:
            return NeckModule(NeckLayer(kind="linear", width=outputs), inputs)

        self.scorers = nn.Parameter(torch.zeros(shape.heads, width))
        self.values = nn.Parameter(torch.zeros(shape.heads, width, width // shape.heads))
        self.proj, self.activation = linear(width, width), activation
        self.norm = NeckModule(NeckLayer(kind="norm", width=width, constant=eps), width)
        self.fc1, self.fc2 = linear(width, shape.mlp_width), linear(shape.mlp_width, width)

    def forward(self, tokens: Tensor, sizes: Tensor | None) -> Tensor:
        logits = functional.linear(tokens, self.scorers).mT
        logits = logits if sizes is None else logits + sizes.log()[:, None].to(logits.dtype)
        means = logits.softmax(-1) @ tokens
        pooled: Tensor = self.proj((means[:, :, None] @ self.values).flatten(1))
        return torch.add(pooled, self.fc2(self.activation(self.fc1(self.norm(pooled)))))


def build_neck(shapes: Sequence[NeckLayer], inputs: int) -> nn.Sequential:
    widths = [inputs, *(shape.width for shape in shapes)]
    return nn.Sequential(*map(NeckModule, shapes, widths))
