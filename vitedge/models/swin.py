"""A Swin's blocks under the names that ours have, so that the same passes prune them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.models.network import BlockStructure, linear_from, with_rows

# Added between tokens that only the shift has brought together. It is the Swin paper's figure.
APART = -100.0


class WindowAttention(nn.Module):
    """It takes over the tensors of torchvision's `ShiftedWindowAttention`, under their names."""

    relative_position_index: Tensor

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.window, self.shift = tuple(source.window_size), tuple(source.shift_size)
        self.num_heads, self.qkv, self.proj = source.num_heads, source.qkv, source.proj
        self.head_width = source.proj.in_features // source.num_heads
        self.relative_position_bias_table = source.relative_position_bias_table
        self.register_buffer("relative_position_index", source.relative_position_index)

    def forward(self, maps: Tensor) -> Tensor:
        """(batch, height, width, channels), in and out."""
        height, width, channels = map(int, maps.shape[1:])
        rows, columns = self.window
        tall, wide = height + -height % rows, width + -width % columns
        down, across = self.shift[0] if tall > rows else 0, self.shift[1] if wide > columns else 0
        if (tall, wide) != (height, width):
            maps = functional.pad(maps, (0, 0, 0, wide - width, 0, tall - height))
        area, count = rows * columns, tall // rows * (wide // columns)
        bias = self.relative_position_bias_table[self.relative_position_index]
        bias = bias.T.reshape(-1, area, area)
        if down or across:
            maps = maps.roll((-down, -across), (1, 2))
            wrapped = 2 * (torch.arange(tall) >= tall - down)[:, None]
            wrapped = wrapped + (torch.arange(wide) >= wide - across)
            sides = self._windows(wrapped[None, :, :, None].to(bias))[:, None]
            bias = bias + APART * (sides != sides.transpose(2, 3)).to(bias)
        parts = self.qkv(self._windows(maps))
        parts = parts.reshape(-1, count, area, 3, self.num_heads, self.head_width)
        query, key, value = parts.permute(3, 0, 1, 4, 2, 5).unbind(0)
        attention = (query * self.head_width**-0.5 @ key.transpose(3, 4) + bias).softmax(-1)
        mixed = (attention @ value).transpose(2, 3).reshape(-1, area, self.proj.in_features)
        mixed = self.proj(mixed)
        tiles: Tensor = mixed.reshape(-1, tall // rows, wide // columns, rows, columns, channels)
        maps = tiles.transpose(2, 3).reshape(-1, tall, wide, channels)
        maps = maps.roll((down, across), (1, 2)) if down or across else maps
        return maps[:, :height, :width]

    def _windows(self, maps: Tensor) -> Tensor:
        """(batch x windows, tokens, channels)."""
        (tall, wide, channels), (rows, columns) = map(int, maps.shape[1:]), self.window
        tiles = maps.reshape(-1, tall // rows, rows, wide // columns, columns, channels)
        return tiles.transpose(2, 3).reshape(-1, rows * columns, channels)


@dataclass(frozen=True)
class _Names:
    """Where a library keeps each part of a block. Queries, keys and values may share a layer."""

    sources: tuple[str, ...] = ("attn.qkv",)
    proj: str = "attn.proj"
    heads: str = "attn.num_heads"
    table: str = "attn.relative_position_bias_table"
    fc1: str = "mlp.fc1"
    fc2: str = "mlp.fc2"


TORCHVISION_BLOCK = "torchvision.models.swin_transformer.SwinTransformerBlock"
TRANSFORMERS_BLOCK = "transformers.models.swin.modeling_swin.SwinLayer"
NAMES = {
    "timm.models.swin_transformer.SwinTransformerBlock": _Names(),
    TORCHVISION_BLOCK: _Names(fc1="mlp.0", fc2="mlp.3"),
    TRANSFORMERS_BLOCK: _Names(
        sources=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        proj="attention.o_proj",
        heads="attention.num_attention_heads",
        table="attention.relative_position_bias.relative_position_bias_table",
    ),
}


class _Layer:
    """One of a block's linear layers, to read or to replace."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, block: "SwinBlock", owner: type) -> nn.Linear:
        layer = block.module.get_submodule(getattr(block.names, self._name))
        assert isinstance(layer, nn.Linear)
        return layer

    def __set__(self, block: "SwinBlock", layer: nn.Linear) -> None:
        block.module.set_submodule(getattr(block.names, self._name), layer)


class SwinBlock:
    proj, fc1, fc2 = _Layer(), _Layer(), _Layer()

    def __init__(self, module: nn.Module) -> None:
        self.module, self.names = module, NAMES[_kind(module)]

    @property
    def structure(self) -> BlockStructure:
        heads = self.module.get_parameter(self.names.table).shape[1]
        width = self.proj.in_features // heads
        return BlockStructure(heads=heads, head_width=width, mlp_width=self.fc1.out_features)

    def keep_head_channels(self, kept: Tensor) -> None:
        """In all but `proj`."""
        inner, width = self.proj.in_features, self.structure.head_width
        for name in self.names.sources:
            layer: Any = self.module.get_submodule(name)
            rows = torch.cat([kept + start for start in range(0, layer.out_features, inner)])
            self.module.set_submodule(name, with_rows(layer, rows))
        table = self.module.get_parameter(self.names.table)
        table.data = table.data[:, kept[::width] // width]
        owner, _, name = self.names.heads.rpartition(".")
        setattr(self.module.get_submodule(owner), name, len(kept) // width)


def swin_blocks(module: nn.Module) -> list[SwinBlock]:
    """None for any other architecture, Swin V2 included."""
    return [SwinBlock(part) for part in module.modules() if _kind(part) in NAMES]


def make_prunable(module: nn.Module) -> None:
    """Let any library's Swin be pruned and resized."""
    for part in list(module.modules()):
        if _kind(part) == TORCHVISION_BLOCK and not isinstance(part.attn, WindowAttention):
            part.attn = WindowAttention(part.attn)  # its own must be as wide as the block
        elif _kind(part) == TRANSFORMERS_BLOCK:
            part.register_forward_pre_hook(partial(_restore, part.window_size, part.shift_size))


def _restore(window: Any, shift: Any, block: Any, _: object) -> None:
    """One small image would otherwise shrink its window for good."""
    block.window_size, block.shift_size = window, shift


def cut_to(module: nn.Module, shapes: Sequence[BlockStructure]) -> None:
    """Give a fresh Swin the shapes of a pruned one, whose weights it can then load."""
    make_prunable(module)
    for block, shape in zip(swin_blocks(module), shapes, strict=True):
        inner = shape.heads * shape.head_width
        block.keep_head_channels(torch.arange(inner))
        block.proj = linear_from(block.proj.weight.data[:, :inner], block.proj.bias.data)
        block.fc1 = with_rows(block.fc1, torch.arange(shape.mlp_width))
        block.fc2 = linear_from(block.fc2.weight.data[:, : shape.mlp_width], block.fc2.bias.data)


def _kind(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"
