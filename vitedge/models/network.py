"""The interface of every network: our elastic ViT, and any other that is wrapped."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar

from torch import Tensor, nn

from vitedge.models.structure import Readout, Structure
from vitedge.support.messages import InputError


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

    def set_classifier(self, weight: Tensor, bias: Tensor) -> None:
        """It reads the `features`, and is in float even if the old one was quantized."""
        if not self.classifier() or len(weight) != self.structure.classes:
            self.reset_classifier(len(weight))
        head = self.classifier()
        assert head
        self.set_submodule(head[0], linear_from(weight, bias))

    def as_exported(self) -> Callable[[Tensor], Tensor]:
        """What its ONNX file must compute."""
        return self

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
            if layer.out_features == self.structure.classes:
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
