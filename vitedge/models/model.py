"""A network with its card."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vitedge.models.card import Card
from vitedge.models.network import NoLinearHeadError
from vitedge.models.vit import ViT, linear_from
from vitedge.models.wrapped import Wrapped
from vitedge.quant.scheme import Scheme
from vitedge.runtime.hashing import content_key
from vitedge.support.errors import InputError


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

    def resize(self, size: tuple[int, int]) -> None:
        self.network.check_size(size)
        self.network.resize(size)
        self.card.preprocessing = self.card.preprocessing.at_size(*size)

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
        """The new head is in float, even where the old one was quantized."""
        self.network.set_submodule(self.head[0], linear_from(weight, bias))

    def reset_head(self, labels: list[str]) -> None:
        """Give it other classes, and a head for them that is yet to be fitted."""
        card = self.card
        if self.scheme:
            raise InputError(
                f"This bundle of {card.source.name} is already quantized. Fine-tune the original "
                "and then compress it, or start from `vitedge export BUNDLE --precision fp32`."
            )
        self.network.reset_classifier(len(labels))
        card.labels, card.synsets, card.gate, card.probed_on = labels, None, None, []
        card.pseudo_labels = {}

    def require_classifier(self) -> None:
        if not self.card.labels:
            raise InputError(
                f"{self.card.source.name} has no classifier. Give it one for your classes with "
                "`vitedge finetune MODEL --data DIR --out DIR`, then use that bundle."
            )


def weights_sha256(network: nn.Module, without: str | None = None) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        if without and name.startswith(without):
            continue
        digest.update(name.encode())
        digest.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
