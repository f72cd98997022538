"""Attention within shifted windows, with any number of heads."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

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
