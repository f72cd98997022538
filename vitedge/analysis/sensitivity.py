"""How much the answer depends on each layer and each head, as KL divergence to second order."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.calibrate.watching import watch_gradients
from vitedge.measure.findings import LayerSensitivity
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.quant.linear import LayerQuantization, QuantLinear
from vitedge.quant.scheme import CPU_SCHEME

# The noise's spread, as a share of that of the layer's output.
NOISE = 0.1


def layer_sensitivities(model: Model, batches: Iterable[Tensor]) -> list[LayerSensitivity]:
    """A float layer is rounded to plain dynamic INT8. `model` is left in float."""
    network = model.network
    assert isinstance(network, ViT)
    quantized = network.structure.quantized
    rounded = {
        name: layer if name in quantized else _in_plain_int8(layer)
        for name, layer in network.linears()
    }
    model.dequantize()
    exact = dict(network.linears())

    def harm(name: str, values: Tensor, gradient: Tensor) -> Tensor:
        output = functional.linear(values, exact[name].weight, exact[name].bias)
        rounding = (gradient * (rounded[name](values) - output)).flatten(1).sum(1).square()
        noise = gradient.flatten(1).square().sum(1) * NOISE**2 * output.flatten(1).var(1)
        return torch.stack([rounding, noise], dim=1) / 2

    return [
        LayerSensitivity(name=name, quantized=name in quantized, rounding=rounding, noise=noise)
        for name, (rounding, noise) in _means(network, exact, batches, harm).items()
    ]


def head_importances(network: ViT, batches: Iterable[Tensor]) -> list[list[float]]:
    """For silencing each head of each block, with no repair."""
    blocks = {str(index): block for index, block in enumerate(network.blocks)}

    def harm(name: str, values: Tensor, gradient: Tensor) -> Tensor:
        block = blocks[name]
        by_channel = (gradient @ block.proj.weight * values).sum(1)
        return by_channel.reshape(len(values), block.heads, -1).sum(2).square() / 2

    layers = {name: block.proj for name, block in blocks.items()}
    return list(_means(network, layers, batches, harm).values())


def _means(
    network: ViT,
    layers: Mapping[str, nn.Module],
    batches: Iterable[Tensor],
    harm: Callable[[str, Tensor, Tensor], Tensor],
) -> dict[str, list[float]]:
    """`harm` gives a row for each image."""
    rows: dict[str, list[Tensor]] = {name: [] for name in layers}

    def see(name: str, values: Tensor, gradient: Tensor) -> None:
        rows[name].append(harm(name, values, gradient).detach())

    watch_gradients(network, layers, batches, see, seed=0)
    return {name: torch.cat(rows[name]).mean(0).tolist() for name in layers}


def _in_plain_int8(source: nn.Linear) -> QuantLinear:
    layer = QuantLinear(source, LayerQuantization(scheme=CPU_SCHEME, mode="dynamic"))
    layer.weight_scale = CPU_SCHEME.weight_scale(layer.weight)
    return layer
