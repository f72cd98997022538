"""A traced graph that computes, in float, what its integer form will, and that form as ONNX."""

import copy
from collections.abc import Collection, Mapping, Sequence

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from vitedge.models.graphs.traced import GraphLayer, OnValue, TracedGraph
from vitedge.models.quantization import ACTIVATION_LEVELS, SMALLEST_SCALE, Scheme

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
            node = copy.deepcopy(source)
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

        return self.graph(pixels, rounded, self.constants())

    def constants(self) -> dict[str, Tensor]:
        return {name: each for layer in self.layers for name, each in layer.constants().items()}


def write_qdq(quantized: QuantizedGraph) -> onnx.ModelProto:
    writer = _Writer(quantized)
    with torch.no_grad():
        for node in quantized.graph.nodes:
            writer.write(copy.deepcopy(node))
    return TracedGraph(writer.nodes, writer.constants, quantized.graph.ends).as_onnx()


class _Writer:
    def __init__(self, quantized: QuantizedGraph) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants = dict(quantized.graph.constants)
        self._quantized = quantized
        self._layers = {each.layer.node.output[0]: each for each in quantized.layers}

    def write(self, node: onnx.NodeProto) -> None:
        output, roundings = node.output[0], self._quantized.roundings
        if output in roundings:
            self._round(node.input[0], roundings[output])
        elif node.op_type == "HardSwish" and output in self._quantized.integer_nodes:
            self._hard_swish(node, roundings[node.input[0]])
        else:
            if output in self._layers:
                self._weights(node, self._layers[output])
            self.nodes.append(node)

    def _round(self, name: str, rounding: Rounding) -> None:
        zero = rounding.zero_point.to(getattr(torch, rounding.scheme.activations))
        grid = self._grid(name, rounding.scale, zero)
        values = name
        if rounding.gain is not None:
            gain = self._constant(f"{name}.gain", rounding.gain)
            values = self._node("Mul", [name, gain], f"{name}.gained")
        codes = self._node("QuantizeLinear", [values, *grid], f"{name}.codes")
        self._node("DequantizeLinear", [codes, *grid], name + ROUNDED)

    def _hard_swish(self, node: onnx.NodeProto, rounding: Rounding) -> None:
        """With -3 at code 0, the gate is the input's own codes, clipped at 3 and read anew."""
        name, codes = node.output[0], f"{node.input[0].removesuffix(ROUNDED)}.codes"
        zero, top = torch.tensor([0, min(2 * int(rounding.zero_point), ACTIVATION_LEVELS)]).byte()
        grid = self._grid(f"{name}.gate", rounding.scale / 6, zero)
        limits = grid[1], self._constant(f"{name}.gate.top", top)
        clipped = self._node("Clip", [codes, *limits], f"{name}.gate.codes")
        gate = self._node("DequantizeLinear", [clipped, *grid], f"{name}.gate")
        self._node("Mul", [node.input[0], gate], name)

    def _weights(self, node: onnx.NodeProto, weights: LayerWeights) -> None:
        layer, rounding = weights.layer, weights.rounding
        self.constants |= weights.constants()
        if not rounding:
            self._keep_in_float(node)
            return
        scale = weights.usable_scale()
        codes = layer.as_stored(weights.scheme.weight_codes(weights.weight, scale).to(torch.int8))
        self._dequantize(layer.weight_name, codes, scale, axis=0 if layer.outputs_first else 1)
        if not weights.scheme.symmetric and len(node.input) > 2:
            scale = (scale * rounding.scale).clamp(min=SMALLEST_SCALE**2)
            self._dequantize(node.input[2], (weights.bias / scale).round().int(), scale, axis=0)

    def _keep_in_float(self, node: onnx.NodeProto) -> None:
        """ONNX Runtime would quantize a layer that it found between two Q/DQ pairs."""
        graph, roundings = self._quantized.graph, self._quantized.roundings
        is_between = node.input[0] in roundings and graph.after_clamp(node) + ROUNDED in roundings
        if is_between and not self._quantized.scheme.symmetric:
            node.input[0] = self._node("Sum", [node.input[0]], f"{node.output[0]}.in_float")

    def _dequantize(self, name: str, codes: Tensor, scale: Tensor, axis: int) -> None:
        """In place of the constant of that name."""
        del self.constants[name]
        grid = self._grid(name, scale, torch.zeros(len(scale), dtype=codes.dtype))
        inputs = [self._constant(f"{name}.codes", codes), *grid]
        self._node("DequantizeLinear", inputs, name, axis)

    def _grid(self, name: str, scale: Tensor, zero_point: Tensor) -> list[str]:
        grid = {f"{name}.scale": scale, f"{name}.zero_point": zero_point}
        self.constants |= grid
        return list(grid)

    def _node(self, kind: str, inputs: list[str], output: str, axis: int | None = None) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [output], output, axis=axis))
        return output

    def _constant(self, name: str, values: Tensor) -> str:
        self.constants[name] = values
        return name
