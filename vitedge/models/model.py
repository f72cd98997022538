"""A network with its card."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vitedge.data.labels import is_nameless, knows_most
from vitedge.models.card import Card
from vitedge.models.framing import Framing
from vitedge.models.labels import read_as
from vitedge.models.network import NoLinearHeadError
from vitedge.models.vit import ViT, linear_from
from vitedge.models.wrapped import Wrapped
from vitedge.outputs.choosing import output_named
from vitedge.quant.scheme import ARM_SCHEME, Scheme
from vitedge.runtime.hashing import content_key
from vitedge.runtime.output_kinds import CLASSES, EMBEDDING
from vitedge.support.errors import InputError
from vitedge.support.progress import log


@dataclass
class Model:
    network: ViT | Wrapped
    card: Card

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())

    @property
    def vit(self) -> ViT:
        """The network, for code that only runs on one that `has_tokens`."""
        assert self.network.has_tokens
        return self.network

    def gmacs(self, trimmed: bool = False) -> float:
        return self.network.macs(trimmed) / 1e9

    @property
    def scheme(self) -> Scheme | None:
        """How it is quantized, if it is."""
        return self.network.structure.scheme

    @property
    def precision(self) -> str:
        return self.scheme.precision if self.scheme else "fp32"

    @property
    def has_full_range(self) -> bool:
        """Its weights would overflow the kernels of an x86 CPU without VNNI."""
        return self.scheme == ARM_SCHEME

    def resize(self, size: tuple[int, int]) -> None:
        self.network.check_size(size)
        self.network.resize(size)
        self.card.preprocessing = self.card.preprocessing.at_size(*size)

    def take_framing(self, framing: Framing) -> None:
        if framing.size not in (None, self.network.structure.image_size):
            assert framing.size
            if self.scheme or any(block.reduction for block in self.network.structure.blocks):
                raise InputError(
                    f"This bundle of {self.card.source.name} is quantized, or has its tokens "
                    "reduced, so its size is fixed. Give --size with the model before that."
                )
            self.resize(framing.size)
        self.card.preprocessing = framing.applied_to(self.card.preprocessing)

    def dequantize(self) -> None:
        self.network.dequantize()
        undone = {"quantize", "quantize_weights"}
        self.card.steps = [step for step in self.card.steps if undone.isdisjoint(step)]

    def identity(self) -> str:
        """Changes whenever the model's answers could."""
        structure = self.network.structure.model_dump()
        return content_key(structure, self.card.model_dump(), weights_sha256(self.network))

    @property
    def head(self) -> tuple[str, nn.Linear]:
        """The linear classifier, and its name."""
        if not (head := self.network.classifier()):
            raise NoLinearHeadError(self.card.source.name)
        return head

    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        """It reads the network's `features`, and is in float even if the old one was quantized."""
        if self.network.has_tokens or not self.network.classifier():
            self.network.reset_classifier(len(weight))
        self.network.set_submodule(self.head[0], linear_from(weight, bias))

    def reset_head(self, labels: list[str], kind: str = CLASSES, width: int | None = None) -> None:
        """Give it other classes, and a head for them that is yet to be fitted.

        An embedding has no labels, but a `width`. With one of 0 it is the model's features.
        """
        card = self.card
        if self.scheme:
            raise InputError(
                f"This bundle of {card.source.name} is already quantized. Fine-tune the original "
                "and then compress it, or start from `vitedge export BUNDLE --precision fp32`."
            )
        self.network.reset_classifier(width or output_named(kind).head_width(labels))
        had_them = knows_most(labels, card.labels, None) or (
            is_nameless(card.labels) and len(card.labels) == len(labels)
        )
        card.was_trained_elsewhere = had_them and not card.history.is_whole
        card.labels, card.synsets, card.probed_on = labels, None, []
        card.pseudo_labels, card.thresholds = {}, None
        card.output_kind, card.output_is_assumed = kind, False

    def require_classifier(self) -> None:
        self.card.require_classifier()

    def require_capturable(self, engine: str) -> None:
        """A user's traced graph reads shapes back from the GPU, which no CUDA graph allows."""
        if self.network.is_traced and self.network.structure.has_own_layers:
            raise InputError(
                f"{self.card.source.name} is kept as its traced graph, which {engine} cannot run. "
                "Use --target onnxruntime-cuda or tensorrt."
            )

    def read_output_as(self, kind: str) -> None:
        """A head of named classes is dropped for an embedding. Any other is its projection."""
        card = self.card
        is_classifier = not (card.output_is_assumed and is_nameless(card.labels))
        if kind == EMBEDDING and card.labels and is_classifier:
            log.info("The embedding of %s is what its classifier reads.", card.source.name)
            self.reset_head([], EMBEDDING)
        elif kind == EMBEDDING and card.labels:
            log.info("The last layer names no classes, so it is kept as part of the embedding.")
        read_as(card, kind)

    @property
    def width(self) -> int:
        """How many outputs it has."""
        structure = self.network.structure
        with torch.no_grad():
            blank = torch.zeros(1, 3, *structure.image_size)
            return structure.classes or int(self.network(blank).shape[1])


def weights_sha256(network: nn.Module, without: str | None = None) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        if without and name.startswith(without):
            continue
        digest.update(name.encode())
        digest.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
