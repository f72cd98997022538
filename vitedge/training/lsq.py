"""LSQ (Esser et al., 2020): the scales of a quantized network, as something to learn.

Ours learns each scale's logarithm, in place of scaling its gradient. `quant/rounding.py` has the
gradient itself.
"""

import torch
from torch import nn

from vitedge.models.network import Network
from vitedge.quant.linear import QuantLinear

# These read one tensor, which the exported graph rounds once for all three.
SHARED_INPUTS = {"query": "key", "value": "key"}


class StepSizes(nn.Module):
    """Each scale is the one from calibration times exp(change), so one rate suits them all."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.changes = nn.ParameterList()
        self._scales: list[tuple[QuantLinear, str, torch.Tensor, int]] = []
        places: dict[tuple[str, str], int] = {}
        for name, layer in network.linears():
            block, _, part = name.rpartition(".")
            owners = {"weight_scale": name, "input_scale": block + SHARED_INPUTS.get(part, part)}
            for kind, owner in owners.items():
                if not isinstance(layer, QuantLinear) or not hasattr(layer, kind):
                    continue
                start = getattr(layer, kind)
                if (kind, owner) not in places:
                    places[kind, owner] = len(self.changes)
                    is_single = layer.quantization.scheme.precision == "fp8"
                    self.changes.append(torch.zeros(() if is_single else start.shape))
                self._scales.append((layer, kind, start, places[kind, owner]))

    def install(self) -> None:
        """Write the present scales into the layers, whose own quantizer then uses them."""
        for layer, kind, start, place in self._scales:
            change = self.changes[place]
            scale = start.to(change.device) * change.exp()
            setattr(layer, kind, layer.quantization.scheme.usable(scale))
