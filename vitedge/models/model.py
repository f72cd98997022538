"""A network with its card."""

import hashlib
from dataclasses import dataclass

import torch
from torch import nn

from vitedge.errors import InputError
from vitedge.files import content_key
from vitedge.models.card import Card
from vitedge.models.vit import ViT, linear_from
from vitedge.models.wrapped import Wrapped
from vitedge.quant.scheme import Scheme


@dataclass
class Model:
    network: ViT | Wrapped
    card: Card

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())

    def gmacs(self, trimmed: bool = False) -> float:
        if isinstance(self.network, ViT):
            return self.network.structure.macs(trimmed) / 1e9
        return self.network.macs() / 1e9

    @property
    def scheme(self) -> Scheme | None:
        """How it is quantized, if it is."""
        if isinstance(self.network, Wrapped):
            return self.network.structure.scheme
        schemes = (layer.scheme for layer in self.network.structure.quantized.values())
        return min(schemes, key=lambda scheme: scheme.bits, default=None)

    @property
    def precision(self) -> str:
        return self.scheme.precision if self.scheme else "fp32"

    def dequantize(self) -> None:
        """Go back to the float weights, which a quantized model keeps."""
        network = self.network
        if isinstance(network, Wrapped):
            network.note(scheme=None)
            network.quantized_graph = None
        else:
            for name in network.structure.quantized:
                layer = network.linear(name)
                network.set_submodule(name, linear_from(layer.weight.data, layer.bias.data))
        undone = {"quantize", "quantize_weights"}
        self.card.steps = [step for step in self.card.steps if undone.isdisjoint(step)]

    def identity(self) -> str:
        """Changes whenever the model's answers could."""
        structure = self.network.structure.model_dump()
        return content_key(structure, self.card.model_dump(), weights_sha256(self.network))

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
