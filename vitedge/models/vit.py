"""The elastic ViT: each block has its own number of heads, MLP width and number of tokens.

Its blocks give `Features`, and a pool or a user's own layers may lie between those and its head.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.models.network import (
    FACTORABLE,
    OF_RAW_TOKENS,
    QUICK_GELU_SLOPE,
    READOUT_PARTS,
    BlockStructure,
    NeckLayer,
    Network,
    PoolStructure,
    Readout,
    ViTStructure,
    linear_from,
    tapped_depths,
    with_rows,
)
from vitedge.models.quantization import GroupedLinear, QuantLinear
from vitedge.models.token_reduction import merge_in_windows, reduce_tokens
from vitedge.support.messages import InputError

# Keeps the spread of equal tokens differentiable, and is exact in half precision.
SPREAD_EPS = 2.0**-14
# The share of its blocks that describe patches best. Half of those tell fine lines better.
PATCH_DEPTH, PATCH_TAPS = 0.75, (0.5,)
# A segmenter's head reads these too, and gives logits for cells of about so many pixels a side.
PIXEL_TAPS, CELL_SIDE = (0.66, 0.83), 4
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
    went into, or -1 if it was pruned. Both are None while no token has gone. `tapped` are the maps
    of earlier blocks that the head reads too.
    """

    tokens: Tensor
    sizes: Tensor | None
    owners: Tensor | None
    prefix: int
    grid: tuple[int, int]
    tapped: tuple[Tensor, ...] = ()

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


class QuickGelu(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values * torch.sigmoid(QUICK_GELU_SLOPE * values)


def _activation(model: ViTStructure) -> nn.Module:
    exact = nn.GELU("tanh" if model.activation == "gelu_tanh" else "none")
    return QuickGelu() if model.activation == "quick_gelu" else exact


class Block(nn.Module):
    def __init__(self, shape: BlockStructure, model: ViTStructure, origin: int) -> None:
        super().__init__()
        self.head_width = shape.head_width
        self.reduction = shape.reduction
        self.origin = origin  # its place in a teacher
        self.prefix_tokens, self.has_class_token = model.prefix_tokens, model.has_class_token
        sizes = shape.linears(model.width)

        def basis(name: str) -> nn.Module:
            return nn.Linear(*sizes[name]) if name in sizes else nn.Identity()

        self.norm1 = nn.LayerNorm(model.width, model.norm_eps)
        self.qkv_basis = basis("qkv_basis")
        self.query = nn.Linear(*sizes["query"])
        self.key = nn.Linear(*sizes["key"])
        self.value = nn.Linear(*sizes["value"])
        self.proj = nn.Linear(*sizes["proj"])
        self.norm2 = nn.LayerNorm(model.width, model.norm_eps)
        self.fc1_basis = basis("fc1_basis")
        self.fc1 = nn.Linear(*sizes["fc1"])
        self.activation = _activation(model)
        self.fc2 = nn.Linear(*sizes["fc2"])
        self.fc2_basis = basis("fc2_basis")

    @property
    def heads(self) -> int:
        return self.query.out_features // self.head_width

    @property
    def structure(self) -> BlockStructure:
        ranks = self.key.in_features, self.fc1.in_features, self.fc2.out_features
        pairs, width = zip(FACTORABLE, ranks, strict=True), self.proj.out_features
        return BlockStructure(
            heads=self.heads,
            head_width=self.head_width,
            mlp_width=self.fc1.out_features,
            reduction=self.reduction,
            ranks={name: rank for name, rank in pairs if rank < width},
        )

    def forward(
        self,
        tokens: Tensor,
        sizes: Tensor | None,
        wanted: int | None = None,
        moves: list[Tensor] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`sizes` counts the patches in each token, once any have merged.

        With `wanted`, only that many leading tokens are computed.
        """
        normed = self.qkv_basis(self.norm1(tokens))
        query = self.by_head(self.query(normed[:, :wanted]))
        key = self.by_head(self.key(normed))
        value = self.by_head(self.value(normed))
        # ToMe's proportional attention: a token that stands for n patches counts n times.
        bias = None if sizes is None else sizes.log()[:, None, None].to(query.dtype)
        mixed = functional.scaled_dot_product_attention(query, key, value, bias)
        tokens = tokens[:, :wanted] + self.proj(mixed.transpose(1, 2).flatten(2))
        if self.reduction and self.reduction.columns and wanted is None:
            tokens, sizes = merge_in_windows(tokens, self.reduction, self.prefix_tokens, moves)
        elif self.reduction and wanted is None:
            class_query = query[:, :, :1] if self.has_class_token else query.mean(2, keepdim=True)
            logits = class_query * self.head_width**-0.5 @ key.mT
            attention = (logits if bias is None else logits + bias).softmax(-1).mean((1, 2))
            tokens, sizes = reduce_tokens(
                tokens, sizes, attention, key.sum(1), self.reduction, self.prefix_tokens, moves
            )
        hidden = self.activation(self.fc1(self.fc1_basis(self.norm2(tokens))))
        return tokens + self.fc2_basis(self.fc2(hidden)), sizes

    def keep_head_channels(self, kept: Tensor) -> None:
        """In all but `proj`."""
        self.query, self.key = with_rows(self.query, kept), with_rows(self.key, kept)
        self.value = with_rows(self.value, kept)

    def by_head(self, features: Tensor) -> Tensor:
        return torch.unflatten(features, 2, (-1, self.head_width)).transpose(1, 2)


class ViT(Network):
    """One with no classes gives its features in place of logits."""

    knows_its_size = True
    finetuning_rate = 1e-4

    def __init__(self, structure: ViTStructure) -> None:
        super().__init__()
        self._built_as = structure
        self.image_size, self.readout = structure.image_size, structure.readout
        self.taps, self.cells = structure.taps, structure.cells
        width, eps = structure.width, structure.norm_eps
        self.embed = nn.Linear(3 * structure.patch_size**2, width)
        self.prefix = nn.Parameter(torch.zeros(structure.prefix_tokens, width))
        self.prefix_positions = nn.Parameter(torch.zeros(structure.prefix_tokens, width))
        self.positions = nn.Parameter(torch.zeros(structure.patches, width))
        self.embed_norm = nn.LayerNorm(width, eps) if structure.has_embed_norm else None
        blocks = (Block(shape, structure, index) for index, shape in enumerate(structure.blocks))
        self.layers = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width, eps)
        pool = structure.pool if structure.readout == "attention" else None
        self.pool = AttentionPool(pool, width, eps, _activation(structure)) if pool else None
        neck_inputs = [structure.features, *(shape.width for shape in structure.neck)]
        self.neck = nn.Sequential(*map(NeckModule, structure.neck, neck_inputs))
        outputs = structure.head_outputs
        self.head = nn.Linear(structure.head_inputs, outputs) if outputs else None
        for name, quantization in structure.quantized.items():
            kind = GroupedLinear if quantization.scheme.group else QuantLinear
            self.set_submodule(name, kind(self.linear(name), quantization))

    @property
    def blocks(self) -> list[Block]:
        return [block for block in self.layers if isinstance(block, Block)]

    @property
    def neck_layers(self) -> list[NeckModule]:
        return [layer for layer in self.neck if isinstance(layer, NeckModule)]

    @property
    def structure(self) -> ViTStructure:
        """Read off the layers, so that it cannot fall behind what a pass did to them."""
        quantized = {
            name: layer.quantization
            for name, layer in self.linears()
            if isinstance(layer, QuantLinear | GroupedLinear)
        }
        return self._built_as.model_copy(
            update={
                "image_size": self.image_size,
                "readout": self.readout,
                "taps": self.taps,
                "pool": self.pool and self._built_as.pool,
                "cells": self.cells,
                "classes": self.head.out_features // self.cells**2 if self.head else 0,
                "blocks": tuple(block.structure for block in self.blocks),
                "quantized": quantized,
                "neck": tuple(layer.shape for layer in self.neck_layers),
            }
        )

    def change_readout(self, readout: Readout) -> None:
        if readout != self.readout:
            self.readout, self.pool = self.structure.with_readout(readout).readout, None
            self.reset_classifier(self.structure.classes)

    def keep_patches(self) -> None:
        if self.readout != "map":
            self.change_readout("map")
            self.layers = nn.ModuleList(self.blocks[: math.ceil(PATCH_DEPTH * len(self.layers))])
            self.taps = PATCH_TAPS
        self.reset_classifier(0)

    def read_pixels(self, classes: int) -> None:
        """The head is linear, and a pixel shuffle (Shi et al., 2016) lays its outputs out."""
        self.change_readout("map")
        self.taps, self.cells = PIXEL_TAPS, max(round(self._built_as.patch_size / CELL_SIDE), 1)
        self.reset_classifier(classes)

    def macs(self, trimmed: bool) -> int:
        return self.structure.macs(trimmed)

    def check_size(self, size: tuple[int, int]) -> None:
        patch = self._built_as.patch_size
        for side in size:
            if side % patch:
                raise InputError(
                    f"{side} px is not a multiple of the model's {patch} px patch. "
                    f"Use {max(1, round(side / patch)) * patch}."
                )

    def resize(self, size: tuple[int, int]) -> None:
        """The position embeddings are interpolated."""
        old, self.image_size = self.structure.grid, size
        positions = resize_positions(self.positions.data, old, self.structure.grid)
        self.positions = nn.Parameter(positions, requires_grad=False)

    def reset_classifier(self, classes: int) -> None:
        outputs = classes * self.cells**2
        blank = torch.zeros(outputs, self.structure.features), torch.zeros(outputs)
        self.neck, self.head = nn.Sequential(), linear_from(*blank) if classes else None

    def set_classifier(self, weight: Tensor, bias: Tensor) -> None:
        self.neck, self.head = nn.Sequential(), linear_from(weight, bias)

    def dequantize(self) -> None:
        for name in self.structure.quantized:
            layer = self.linear(name)
            self.set_submodule(name, linear_from(layer.weight.data, layer.bias.data))

    def parameter_depths(self) -> dict[str, int]:
        def depth(name: str) -> int:
            part, _, rest = name.partition(".")
            if part == "layers":
                return len(self.layers) - int(rest.partition(".")[0])
            return {"head": 0, "neck": 0, "pool": 1, "norm": 1}.get(part, len(self.layers) + 1)

        return {name: depth(name) for name, _ in self.named_parameters()}

    def folded_layers(self) -> list[nn.Linear]:
        return [layer for _, layer in self.linears() if layer is not self.head]

    def linear(self, name: str) -> nn.Linear:
        return dict(self.linears())[name]

    def starting_tokens(self) -> Tensor:
        """What each token holds before any pixel is added to it."""
        return torch.cat([self.prefix + self.prefix_positions, self.positions])

    def forward(self, pixels: Tensor) -> Tensor:
        return self.logits(self.features(pixels))

    def logits(self, features: Tensor) -> Tensor:
        values: Tensor = self.neck(features)
        values = self.head(values) if self.head else values
        is_map = values.ndim == 4
        return functional.pixel_shuffle(values.movedim(3, 1), self.cells) if is_map else values

    def features_and_logits(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return (features := self.features(pixels)), self.logits(features)

    def features(self, pixels: Tensor) -> Tensor:
        [last] = deque(self.block_outputs(pixels, True, self.readout == "map"), maxlen=1)
        return self.read_out(last)

    def block_outputs(
        self, pixels: Tensor, trimmed: bool = False, with_owners: bool = True
    ) -> Iterator[Features]:
        """Each block in turn. If `trimmed`, the last computes only what the classifier reads."""
        found = self.features_of(self.embedded(pixels), None)
        depths = tapped_depths(self.taps, len(self.layers))
        for index, block in enumerate(self.blocks, start=1):
            moves: list[Tensor] | None = [] if with_owners else None
            wanted = self.last_tokens if trimmed and index == len(self.layers) else None
            tokens, sizes = block(found.tokens, found.sizes, wanted, moves)
            found = found.after(tokens, sizes, moves or ())
            maps = (found.as_map() for depth in depths if depth == index)
            yield (found := replace(found, tapped=(*found.tapped, *maps)))

    def features_of(self, tokens: Tensor, sizes: Tensor | None) -> Features:
        rows, columns = (side // self._built_as.patch_size for side in self.image_size)
        return Features(tokens, sizes, None, len(self.prefix), (rows, columns))

    def read_out(self, features: Features, readout: Readout | None = None) -> Tensor:
        """What a classifier would read, if the model ended with these features."""
        readout, tokens = readout or self.readout, features.tokens
        reads_leading, moments = READOUT_PARTS[readout]
        if readout == "map":
            return torch.cat([*map(self.norm, (*features.tapped, features.as_map()))], dim=3)
        if moments and readout not in OF_RAW_TOKENS:
            features = replace(features, tokens=self.norm(tokens))
        if self.pool and readout == "attention":
            pooled: Tensor = self.pool(features.tokens, features.sizes)
            return pooled
        wanted = self._built_as.readout_tokens if reads_leading else 0
        parts = features.moments(moments) if moments else []
        parts = [self.norm(parts[0])] if readout == "mean_then_norm" else parts
        return torch.cat([self.norm(tokens[:, :wanted])] * bool(wanted) + parts, dim=1).flatten(1)

    @property
    def last_tokens(self) -> int | None:
        return self._built_as.readout_tokens if self.readout == "tokens" else None

    def embedded(self, pixels: Tensor) -> Tensor:
        patch = self._built_as.patch_size
        rows, columns = pixels.shape[2] // patch, pixels.shape[3] // patch
        tiles = pixels[:, :, : rows * patch, : columns * patch]
        tiles = tiles.reshape(-1, 3, rows, patch, columns, patch).permute(0, 2, 4, 1, 3, 5)
        patches = self.embed(tiles.reshape(pixels.shape[0], rows * columns, -1))
        tokens = functional.pad(patches, (0, 0, len(self.prefix), 0)) + self.starting_tokens()
        return self.embed_norm(tokens) if self.embed_norm else tokens


def assemble(structure: ViTStructure, tensors: dict[str, Tensor]) -> ViT:
    """A ViT that takes over `tensors`, without first filling its own with random numbers."""
    with torch.device("meta"):
        network = ViT(structure)
    network.load_state_dict(tensors, assign=True)
    return network.eval().requires_grad_(False)


def resize_positions(
    positions: Tensor, old: tuple[int, int], new: tuple[int, int], antialias: bool = True
) -> Tensor:
    """Position embeddings for another grid of patches."""
    if old == new:
        return positions
    plane = positions.T.reshape(1, -1, *old)
    resized = functional.interpolate(plane, new, mode="bicubic", antialias=antialias)
    return resized[0].flatten(1).T.contiguous()
