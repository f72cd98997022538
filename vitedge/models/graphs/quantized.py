"""A traced graph that computes, in float, what its integer form will compute."""

from collections.abc import Collection, Mapping, Sequence

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from vitedge.models.graphs.layers import GraphLayer
from vitedge.models.graphs.traced import OnValue, TracedGraph
from vitedge.quant.scheme import Scheme

ROUNDED = ".rounded"
LARGEST_BIAS_CODE = 2**30


class Rounding(nn.Module):
    """A tensor's grid. With a `gain`, its channels are rescaled first, at run time.

    One that `is_fixed` must keep its scale, as the engine's kernels rely on where it ends.
    """

    scale: Tensor
    zero_point: Tensor
    gain: Tensor | None

    def __init__(
        self, scheme: Scheme, scale: Tensor, zero_point: Tensor, gain: Tensor | None, is_fixed: bool
    ) -> None:
        super().__init__()
        self.scheme, self.is_fixed = scheme, is_fixed
        self.register_buffer("scale", scale)
        self.register_buffer("zero_point", zero_point)
        self.register_buffer("gain", gain)

    def gained(self, values: Tensor) -> Tensor:
        return values if self.gain is None else values * self.gain

    def forward(self, values: Tensor) -> Tensor:
        return self.scheme.round_activation(self.gained(values), self.scale, self.zero_point)

    def error(self, values: Tensor) -> Tensor:
        rounded = self.forward(values)
        return (rounded if self.gain is None else rounded.div_(self.gain)).sub_(values)


class LayerWeights(nn.Module):
    """A layer's weight and bias, for an input with that `rounding`. With none it is in float."""

    weight: Tensor
    bias: Tensor
    weight_scale: Tensor

    def __init__(self, layer: GraphLayer, scheme: Scheme, rounding: Rounding | None) -> None:
        super().__init__()
        self.layer, self.scheme, self.rounding = layer, scheme, rounding
        weight = layer.weight
        if rounding and rounding.gain is not None:
            weight = weight / layer.along_inputs(rounding.gain.flatten())
        self.register_buffer("weight", weight)
        self.register_buffer("bias", layer.bias)
        self.register_buffer("weight_scale", scheme.weight_scale(weight))

    def usable_scale(self) -> Tensor:
        if self.scheme.symmetric or not self.rounding:
            return self.weight_scale
        # A nearly dead channel's scale is so small that its bias would overflow 32 bits.
        least = self.bias.abs() / self.rounding.scale / LARGEST_BIAS_CODE
        return torch.maximum(self.weight_scale, least.detach())

    def rounded_weight(self) -> Tensor:
        if not self.rounding:
            return self.weight
        return self.scheme.round_weight(self.weight, self.usable_scale())

    def constants(self) -> dict[str, Tensor]:
        layer = self.layer
        found = {layer.weight_name: layer.as_stored(self.rounded_weight())}
        return found | ({layer.bias_name: self.bias} if layer.bias_name else {})


class QuantizedGraph(nn.Module):
    """In `graph`, an Identity node stands for each rounding, and its output ends in `ROUNDED`."""

    def __init__(
        self,
        graph: TracedGraph,
        scheme: Scheme,
        layers: Sequence[LayerWeights],
        roundings: Mapping[str, Rounding],
        rounded_inputs: Mapping[str, Collection[str]],
        integer_nodes: Collection[str],
    ) -> None:
        """Nodes go by their first outputs. Each reads its `rounded_inputs` through `roundings`."""
        super().__init__()
        self.scheme, self.layers, self.integer_nodes = scheme, list(layers), set(integer_nodes)
        self.roundings: dict[str, Rounding] = {}
        nodes = []
        for source in graph.nodes:
            node = onnx.NodeProto.FromString(source.SerializeToString())
            for place, name in enumerate(source.input):
                if name not in rounded_inputs.get(node.output[0], ()):
                    continue
                node.input[place] = rounded = name + ROUNDED
                if rounded not in self.roundings:
                    self.roundings[rounded] = roundings[name]
                    nodes.append(helper.make_node("Identity", [name], [rounded]))
            nodes.append(node)
        self.graph = TracedGraph(nodes, graph.constants, graph.ends)
        self._parts = nn.ModuleList([*self.layers, *self.roundings.values()])

    def forward(self, pixels: Tensor, on_value: OnValue = lambda *_: None) -> Tensor:
        def rounded(name: str, values: Tensor) -> Tensor | None:
            rounding = self.roundings.get(name)
            return rounding.forward(values) if rounding else on_value(name, values)

        weights = {name: each for layer in self.layers for name, each in layer.constants().items()}
        return self.graph(pixels, rounded, weights)
