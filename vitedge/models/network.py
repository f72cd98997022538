"""The interface of every network. Other code asks it what it can do, and never what class it is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from torch import Tensor, nn

from vitedge.models.structure import Structure
from vitedge.support.errors import InputError


class Network(nn.Module, ABC):
    """Pixels in, logits out. Its `structure` has the same flags, for checks ahead of any work.

    - `has_tokens`: patch tokens pass through blocks that can be read, dropped and shortened.
    - `is_traced`: its ONNX graph comes from PyTorch's tracer, and is quantized as a graph.
    - `blocks`: those whose heads and MLP units can be pruned. There may be none.
    """

    has_tokens: ClassVar[bool]
    is_traced: ClassVar[bool]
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
        """The features are what the classifier reads or, if it has none, the logits again."""
        if not (head := self.classifier()):
            return (logits := self(pixels)), logits
        seen: list[Tensor] = []
        with head[1].register_forward_pre_hook(lambda _, given: seen.append(given[0].flatten(1))):
            logits = self(pixels)
        return seen[0], logits


class NoLinearHeadError(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} does not end in a single linear layer, so it cannot take a new head. Choose "
            "another model."
        )
