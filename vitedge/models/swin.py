"""A Swin's blocks under the names that ours have, so that the same passes prune them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vitedge.models.structure import BlockStructure
from vitedge.models.vit import linear_from, with_rows
from vitedge.models.window_attention import WindowAttention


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
