"""Writing a quantized graph as ONNX, with a Q/DQ pair for each rounding."""

import onnx
import torch
from onnx import helper
from torch import Tensor

from vitedge.models.graphs.quantized import ROUNDED, LayerWeights, QuantizedGraph, Rounding
from vitedge.models.graphs.traced import TracedGraph
from vitedge.quant.scheme import ACTIVATION_LEVELS, SMALLEST_SCALE


def write_qdq(quantized: QuantizedGraph) -> onnx.ModelProto:
    writer = _Writer(quantized)
    with torch.no_grad():
        for node in quantized.graph.nodes:
            writer.write(onnx.NodeProto.FromString(node.SerializeToString()))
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
        return [
            self._constant(f"{name}.scale", scale),
            self._constant(f"{name}.zero_point", zero_point),
        ]

    def _node(self, kind: str, inputs: list[str], output: str, axis: int | None = None) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [output], output, axis=axis))
        return output

    def _constant(self, name: str, values: Tensor) -> str:
        self.constants[name] = values
        return name
