"""How much the answer depends on each layer and each head, as KL divergence to second order."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.calibrate.sensitivity import divergence_from, sensitivities
from vitedge.measure.analysis_schema import LayerSensitivity
from vitedge.models.model import Model
from vitedge.quant.linear import LayerQuantization, QuantLinear
from vitedge.quant.scheme import CPU_SCHEME

# The noise's spread, as a share of that of the layer's output.
NOISE = 0.1


def layer_sensitivities(model: Model, batches: Iterable[Tensor]) -> list[LayerSensitivity]:
    """A float layer is rounded to plain dynamic INT8. `model` is left in float."""
    network = model.vit
    quantized = network.structure.quantized
    rounded = dict(network.linears())
    rounded |= {name: _in_plain_int8(rounded[name]) for name in rounded if name not in quantized}
    model.dequantize()
    exact = dict(network.linears())

    def divergences(name: str, values: Tensor, gradient: Tensor, images: int) -> Tensor:
        output = functional.linear(values, exact[name].weight, exact[name].bias)
        rounding = divergence_from(rounded[name](values) - output, gradient, images)
        variance = output.flatten(1).var(1, correction=0)  # a pruned layer may have one output
        noise = gradient.flatten(1).square().sum(1) * NOISE**2 * variance
        return torch.stack([rounding, noise / 2], dim=1)

    return [
        LayerSensitivity(name=name, quantized=name in quantized, rounding=rounding, noise=noise)
        for name, means in sensitivities(model, exact, batches, divergences).items()
        for rounding, noise in [means.tolist()]
    ]


def head_importances(model: Model, batches: Iterable[Tensor]) -> list[list[float]]:
    """For silencing each head with no repair: Michel et al. (2019), but squared and unlabelled."""
    blocks = {str(index): block for index, block in enumerate(model.vit.blocks)}

    def divergences(name: str, values: Tensor, gradient: Tensor, images: int) -> Tensor:
        block = blocks[name]
        by_channel = (gradient @ block.proj.weight * values).sum(1)
        return by_channel.reshape(images, block.heads, -1).sum(2).square() / 2

    layers = {name: block.proj for name, block in blocks.items()}
    return [means.tolist() for means in sensitivities(model, layers, batches, divergences).values()]


def _in_plain_int8(source: nn.Linear) -> QuantLinear:
    layer = QuantLinear(source, LayerQuantization(scheme=CPU_SCHEME, mode="dynamic"))
    layer.weight_scale = CPU_SCHEME.weight_scale(layer.weight)
    return layer
