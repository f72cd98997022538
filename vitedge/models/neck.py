"""What a ViT's blocks give, and what lies between that and its last linear layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.models.structure import NeckLayer, PoolStructure

# Keeps the spread of equal tokens differentiable, and is exact in half precision.
SPREAD_EPS = 2.0**-14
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


@dataclass(frozen=True)
class Features:
    """What leaves a block: `prefix` tokens, and then those of the patches of a `grid`.

    `sizes` counts the patches in each token. `owners` (batch, input tokens) has the token that each
    went into, or -1 if it was pruned. Both are None while no token has gone.
    """

    tokens: Tensor
    sizes: Tensor | None
    owners: Tensor | None
    prefix: int
    grid: tuple[int, int]

    def after(self, tokens: Tensor, sizes: Tensor | None, moves: Sequence[Tensor]) -> Self:
        """Each of `moves` says where each token went, as `owners` does."""
        owners = self.owners
        for move in moves:
            owners = (
                move if owners is None else move.gather(1, owners.relu()).where(owners >= 0, -1)
            )
        return replace(self, tokens=tokens, sizes=sizes, owners=owners)

    @property
    def members(self) -> Tensor | None:
        """(batch, tokens, input tokens), which is 1 for those that make up each token."""
        if self.owners is None:
            return None
        places = torch.arange(self.tokens.shape[1], device=self.owners.device)
        return (self.owners[:, None] == places[:, None]).float()

    def moments(self, count: int) -> list[Tensor]:
        """The patches' mean and then their spread, counting each token by its size."""
        patches, sizes = self.tokens[:, self.prefix :], self.sizes
        counts = torch.ones_like(patches[..., 0]) if sizes is None else sizes[:, self.prefix :]
        shares = (counts / counts.sum(1, keepdim=True))[:, None].to(patches.dtype)
        found = [mean := shares @ patches]
        if count > 1:
            found.append((shares @ (patches - mean).square() + SPREAD_EPS).sqrt())
        return found

    def as_map(self) -> Tensor:
        """(batch, rows, columns, width). Each patch has its token: ToMe's unmerge."""
        tokens = self.tokens
        if self.owners is not None:
            tokens = tokens.take_along_dim(self.owners[..., None], dim=1)
        return torch.unflatten(tokens[:, self.prefix :], 1, self.grid)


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
