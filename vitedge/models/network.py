"""The interface of every network, and its structure: all of it but its numbers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn

from vitedge.models.quantization import CPU_SCHEME, LayerQuantization, Scheme
from vitedge.support.messages import InputError

ReductionMethod = Literal["merge", "prune"]
Factorable = Literal["qkv", "fc1", "fc2"]
FACTORABLE: tuple[Factorable, ...] = get_args(Factorable)
Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]
Readout = Literal[
    "tokens", "tokens_and_mean", "pooled", "mean", "mean_then_norm", "raw_mean", "attention", "map"
]
NeckKind = Literal[
    "linear",
    "norm",
    "unit",
    "relu",
    "leaky_relu",
    "gelu",
    "gelu_tanh",
    "silu",
    "hardswish",
    "tanh",
    "sigmoid",
]
# Whether the classifier reads the leading tokens, and how many moments of the patch tokens.
READOUT_PARTS: dict[Readout, tuple[bool, int]] = {
    "tokens": (True, 0),
    "tokens_and_mean": (True, 1),
    "pooled": (True, 2),
    "mean": (False, 1),
    "mean_then_norm": (False, 1),
    "raw_mean": (False, 1),
    "attention": (False, 1),
    "map": (False, 1),
}
# These average the tokens as the last block left them, and the rest once they are normalised.
OF_RAW_TOKENS = "mean_then_norm", "raw_mean"
QUICK_GELU_SLOPE = 1.702


class Record(BaseModel):
    """Part of a stored format."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class TokenReduction(Record):
    """After a block's attention, `keep` patch tokens remain.

    If they still form a grid of so many `columns`, they merge only within windows of two by two.
    """

    method: ReductionMethod
    keep: int
    columns: int | None = None


class BlockStructure(Record):
    """A layer with one of the `ranks` is factored. Its `basis` maps between that rank and the
    model's width, and so runs before the query, key and value or `fc1`, but after `fc2`.
    """

    heads: int
    head_width: int
    mlp_width: int
    reduction: TokenReduction | None = None
    ranks: dict[Factorable, int] = Field(default_factory=dict)

    def linears(self, width: int) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each linear layer, in the order in which they run."""
        inner = self.heads * self.head_width
        qkv, fc1, fc2 = (self.ranks.get(name, width) for name in FACTORABLE)
        sizes = {
            "qkv_basis": (width, qkv),
            **dict.fromkeys(("query", "key", "value"), (qkv, inner)),
            "proj": (inner, width),
            "fc1_basis": (width, fc1),
            "fc1": (fc1, self.mlp_width),
            "fc2": (self.mlp_width, fc2),
            "fc2_basis": (fc2, width),
        }
        absent = {f"{name}_basis" for name in FACTORABLE if name not in self.ranks}
        return {name: size for name, size in sizes.items() if name not in absent}

    def highest_rank(self, name: Factorable, width: int) -> int:
        """Above it, two factors have no fewer weights than the one layer."""
        other = 3 * self.heads * self.head_width if name == "qkv" else self.mlp_width
        return (width * other - 1) // (width + other)


class NeckLayer(Record):
    """It gives `width` values. `constant` is a norm's epsilon, or a leaky ReLU's slope."""

    kind: NeckKind
    width: int
    constant: float = 0


class PoolStructure(Record):
    heads: int
    mlp_width: int


class ViTStructure(Record):
    """Prefix tokens (class, distillation, registers) come first and are never reduced.

    The classifier reads the first `readout_tokens` of them, side by side. A `pooled` readout adds
    the mean and the spread of the patch tokens, which say more than those in a shallow model.

    Unless it `has_class_token`, the mean query stands in for that token's in choosing tokens.
    The readout `attention` is that of a `pool`. With `map`, the head reads each patch by itself:
    as it leaves each of the `taps`, which are shares of the depth, and then the last block. It
    gives logits for so many `cells` along each side of the patch.
    A `neck` lies between the readout and the head, and goes when a new head is fitted.
    """

    kind: Literal["vit"] = "vit"
    image_size: tuple[int, int]
    patch_size: int
    width: int
    classes: int
    blocks: tuple[BlockStructure, ...]
    prefix_tokens: int = 1
    readout_tokens: int = 1
    readout: Readout = "tokens"
    norm_eps: float = 1e-6
    activation: Activation = "gelu"
    has_class_token: bool = True
    has_embed_norm: bool = False
    quantized: dict[str, LayerQuantization] = {}
    neck: tuple[NeckLayer, ...] = ()
    pool: PoolStructure | None = None
    taps: tuple[float, ...] = ()
    cells: int = 1

    @property
    def head_inputs(self) -> int:
        return self.neck[-1].width if self.neck else self.features

    @property
    def head_outputs(self) -> int:
        return self.classes * self.cells**2

    @property
    def scheme(self) -> Scheme | None:
        schemes = (layer.scheme for layer in self.quantized.values())
        return min(schemes, key=lambda scheme: scheme.bits, default=None)

    @property
    def stride(self) -> int:
        return self.patch_size

    @property
    def grid(self) -> tuple[int, int]:
        return self.image_size[0] // self.patch_size, self.image_size[1] // self.patch_size

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def features(self) -> int:
        reads_leading, moments = READOUT_PARTS[self.readout]
        return (reads_leading * self.readout_tokens + moments + len(self.taps)) * self.width

    @property
    def tapped_depths(self) -> list[int]:
        return tapped_depths(self.taps, len(self.blocks))

    @property
    def last_tokens(self) -> int | None:
        """How many leading tokens the last block computes, if not all."""
        return self.readout_tokens if self.readout == "tokens" else None

    def as_vit(self) -> Self:
        return self

    def with_readout(self, readout: Readout | None) -> Self:
        """This and the next two refuse what the network cannot take."""
        if self.readout == "map" and readout not in (None, "map"):
            raise InputError("its head reads every patch, so it takes no `readout`.")
        if readout == "tokens" and not self.readout_tokens:
            raise InputError("it has no class token to read. Give `readout: pooled`.")
        return self.model_copy(update={"readout": readout or self.readout}).with_blocks(self.blocks)

    def with_blocks(self, blocks: Iterable[BlockStructure]) -> Self:
        blocks = tuple(blocks)
        prunes = any(each.reduction and each.reduction.method == "prune" for each in blocks)
        if prunes and self.readout == "map":
            raise InputError("its head reads every patch, and pruned ones are gone. Merge them.")
        return self.model_copy(update={"blocks": blocks})

    def once_quantized(self, in_static_integers: bool) -> Self:
        return self

    @property
    def layer_names(self) -> list[str]:
        """Of the layers that can be quantized."""
        blocks = enumerate(self.blocks)
        inner = [f"layers.{at}.{part}" for at, each in blocks for part in each.linears(self.width)]
        return ["embed", *inner, *(["head"] if self.classes else [])]

    def token_counts(self) -> list[int]:
        """The tokens that enter each block, and then those that leave the last."""
        counts = [self.prefix_tokens + self.patches]
        for block in self.blocks:
            cut = block.reduction
            counts.append(self.prefix_tokens + cut.keep if cut else counts[-1])
        return counts

    def macs(self, trimmed: bool) -> int:
        """Multiply-accumulates in one image's layers and attention, token selection aside.

        `trimmed` counts the last block as it runs: only for the tokens that the classifier reads.
        """
        total = self.patches * 3 * self.patch_size**2 * self.width
        if self.pool and self.readout == "attention":
            mixing = self.pool.heads * self.token_counts()[-1]
            total += 2 * self.width * (mixing + self.width + self.pool.mlp_width)
        head_rows = self.patches if self.readout == "map" else 1
        total += head_rows * self.head_inputs * self.head_outputs
        return total + sum(self.block_macs(trimmed))

    def block_macs(self, trimmed: bool) -> list[int]:
        counts, totals = self.token_counts(), []
        for index, block in enumerate(self.blocks):
            keys, queries, kept = counts[index], counts[index], counts[index + 1]
            if trimmed and self.last_tokens and index == len(self.blocks) - 1:
                queries = kept = self.last_tokens
            rows = dict.fromkeys(("qkv_basis", "key", "value"), keys)
            rows |= dict.fromkeys(("query", "proj"), queries)
            sizes = block.linears(self.width).items()
            in_layers = sum(rows.get(name, kept) * math.prod(size) for name, size in sizes)
            totals.append(in_layers + 2 * queries * keys * block.heads * block.head_width)
        return totals


class WrappedStructure(Record):
    """Enough for the library to build the architecture again. `scheme` is set once quantized.

    Only a Swin has `blocks`. A module from the user's own code is kept as its `onnx` graph.
    """

    has_class_token: ClassVar[bool] = False
    stride: ClassVar[int] = 32

    kind: Literal["wrapped"] = "wrapped"
    library: Literal["timm", "torchvision", "transformers", "onnx"]
    architecture: str
    classes: int
    image_size: tuple[int, int]
    arguments: dict[str, Any] = Field(default_factory=dict)
    is_fused: bool = False
    scheme: Scheme | None = None
    blocks: tuple[BlockStructure, ...] = ()
    layer_names: list[str] = Field([], exclude=True, repr=False)

    @property
    def has_own_layers(self) -> bool:
        """Whether any came from the user's code, and not from a library."""
        return self.library == "onnx"

    @property
    def head_outputs(self) -> int:
        return self.classes

    def as_vit(self) -> ViTStructure:
        raise InputError(
            f"it needs a plain Vision Transformer, and {self.architecture} is not one. "
            "Use the recipe `int8`."
        )

    def with_readout(self, readout: Readout | None) -> Self:
        if readout not in (None, "map") or self.scheme:
            raise InputError(
                f"{self.architecture} is not a plain Vision Transformer, so it takes no "
                "`readout`, and `fit_head` goes before `quantize`."
            )
        return self

    def with_blocks(self, blocks: Iterable[BlockStructure]) -> Self:
        if not self.blocks:
            raise InputError(
                f"it needs a plain Vision Transformer or a Swin, and {self.architecture} is "
                "neither. Use the recipe `int8`."
            )
        return self.model_copy(update={"blocks": tuple(blocks)})

    def once_quantized(self, in_static_integers: bool) -> Self:
        if not in_static_integers:
            raise InputError(
                f"{self.architecture} is not a plain Vision Transformer, so it takes "
                "neither `mode: dynamic` nor FP8. Use the recipe `int8`."
            )
        # The target has yet to choose the scheme; later passes need only know of one.
        return self.model_copy(update={"scheme": CPU_SCHEME})


Structure = ViTStructure | WrappedStructure


class Network(nn.Module, ABC):
    """A backbone, whose `features` a linear head reads: as one vector, or as a map.

    Its `structure` serves for checks ahead of any work. One that `knows_its_size` has weights that
    fit only one size of input.
    """

    knows_its_size: ClassVar[bool]
    finetuning_rate: ClassVar[float]

    @property
    @abstractmethod
    def structure(self) -> Structure: ...

    @abstractmethod
    def macs(self, trimmed: bool) -> int:
        """Multiply-accumulates for one image. `trimmed` leaves out what the export skips."""

    @abstractmethod
    def check_size(self, size: tuple[int, int]) -> None:
        """Refuse an input size that it cannot take."""

    @abstractmethod
    def resize(self, size: tuple[int, int]) -> None: ...

    @abstractmethod
    def reset_classifier(self, classes: int) -> None:
        """Give it a head of zeros, or none for 0 classes, or raise `NoLinearHeadError`."""

    @abstractmethod
    def change_readout(self, readout: Readout) -> None:
        """The head then reads other features, and is blank until it is fitted."""

    @abstractmethod
    def keep_patches(self) -> None:
        """End it where a patch's features still describe that patch, with no head.

        The last layers describe the whole image, and so tell a small defect worse. One that ends so
        already stays as it is.
        """

    @abstractmethod
    def read_pixels(self, classes: int) -> None:
        """Give it a blank head that tells so many classes apart in each part of the image."""

    def set_classifier(self, weight: Tensor, bias: Tensor) -> None:
        """It reads the `features`, and is in float even if the old one was quantized."""
        if not self.classifier() or len(weight) != self.structure.head_outputs:
            self.reset_classifier(len(weight))
        head = self.classifier()
        assert head
        self.set_submodule(head[0], linear_from(weight, bias))

    def stored_graphs(self) -> dict[str, bytes]:
        """What a checkpoint keeps of it beside its tensors, by the names of the files."""
        return {}

    def check_exportable(self, name: str) -> None:
        """Refuse one that cannot be written as ONNX."""

    def check_capturable(self, name: str, engine: str) -> None:
        """Refuse one that cannot run as a CUDA graph."""

    @abstractmethod
    def dequantize(self) -> None:
        """Go back to the float weights, which a quantized network keeps."""

    @abstractmethod
    def parameter_depths(self) -> dict[str, int]:
        """How many levels each parameter lies below the head, for layer-wise rate decay."""

    def folded_layers(self) -> list[nn.Linear]:
        """Those that a LayerScale may have been folded into on import."""
        return []

    def linears(self) -> Iterator[tuple[str, nn.Linear]]:
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                yield name, layer

    def classifier(self) -> tuple[str, nn.Linear] | None:
        """The linear layer that gives the logits, and its name."""
        for name, layer in list(self.linears())[-1:]:
            if layer.out_features == self.structure.head_outputs:
                return name, layer
        return None

    def features(self, pixels: Tensor) -> Tensor:
        return self.features_and_logits(pixels)[0]

    def features_and_logits(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The features are what the classifier reads or, if it has none, the logits again.

        A map of features has its channels last, and one of logits has them first.
        """
        if not (head := self.classifier()):
            return (logits := self(pixels)), logits
        seen: list[Tensor] = []
        with head[1].register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            logits = self(pixels)
        return seen[0] if logits.ndim > 2 else seen[0].flatten(1), logits


class NoLinearHeadError(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} does not end in a single linear layer, so it cannot take a new head. Choose "
            "another model."
        )


def tapped_depths(taps: Iterable[float], depth: int) -> list[int]:
    """Counted from 1. Dropping blocks moves them, and so leaves the head its inputs."""
    return [math.ceil(share * depth) for share in taps]


def with_rows(layer: nn.Linear, kept: Tensor) -> nn.Linear:
    """A layer that gives only those outputs."""
    bias = None if layer.bias is None else layer.bias.data[kept]
    return linear_from(layer.weight.data[kept], bias)


def linear_from(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.contiguous(), requires_grad=False)
    return layer
