"""LSQ (Esser et al., 2020): the scales of a quantized network, as something to learn.

Ours learns each scale's logarithm, in place of scaling its gradient. `quant/rounding.py` has the
gradient itself.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from vitedge.models.graphs.quantized import QuantizedGraph
from vitedge.models.network import Network
from vitedge.quant.linear import QuantLinear
from vitedge.quant.scheme import Scheme

# These read one tensor, which the exported graph rounds once for all three.
SHARED_INPUTS = {"query": "key", "value": "key"}


class Scale(NamedTuple):
    """A module's buffer of that `name`. Those with one `owner` stay equal."""

    module: nn.Module
    name: str
    scheme: Scheme
    owner: Hashable


def linear_scales(network: Network) -> Iterator[Scale]:
    for name, layer in network.linears():
        block, _, part = name.rpartition(".")
        owners = {"weight_scale": name, "input_scale": block + SHARED_INPUTS.get(part, part)}
        for kind, owner in owners.items():
            if isinstance(layer, QuantLinear) and hasattr(layer, kind):
                yield Scale(layer, kind, layer.quantization.scheme, (kind, owner))


def graph_scales(graph: QuantizedGraph) -> list[Scale]:
    layers = [Scale(x, "weight_scale", x.scheme, x) for x in graph.layers if x.rounding]
    learned = (each for each in graph.roundings.values() if not each.is_fixed)
    return layers + [Scale(each, "scale", each.scheme, each) for each in learned]


class StepSizes(nn.Module):
    """Each scale is the one from calibration times exp(change), so one rate suits them all."""

    def __init__(self, scales: Iterable[Scale]) -> None:
        super().__init__()
        self.changes = nn.ParameterList()
        self._scales: list[tuple[Scale, torch.Tensor, int]] = []
        places: dict[Hashable, int] = {}
        for scale in scales:
            start = getattr(scale.module, scale.name)
            if scale.owner not in places:
                places[scale.owner] = len(self.changes)
                is_single = scale.scheme.precision == "fp8"
                self.changes.append(torch.zeros(() if is_single else start.shape))
            self._scales.append((scale, start, places[scale.owner]))

    def install(self) -> None:
        """Write the present scales into the layers, whose own quantizer then uses them."""
        for scale, start, place in self._scales:
            change = self.changes[place]
            learned = start.to(change.device) * change.exp()
            setattr(scale.module, scale.name, scale.scheme.usable(learned))
