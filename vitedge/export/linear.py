"""Linear layers as standard ONNX operators, in the patterns that ONNX Runtime fuses."""

import torch
from onnx import TensorProto
from torch import nn

from vitedge.export.graph import Graph
from vitedge.quant.linear import QuantLinear


def write_linears(graph: Graph, layers: list[nn.Linear], values: str) -> list[str]:
    """Layers that read the same `values`. Those with one input grid share its rounding."""
    rounded: dict[object, list[str]] = {}
    outputs = []
    for layer in layers:
        if not isinstance(layer, QuantLinear):
            product = graph.op("MatMul", values, layer.weight.T.contiguous())
            outputs.append(graph.op("Add", product, layer.bias))
            continue
        grid = _input_grid(layer)
        if grid not in rounded:
            rounded[grid] = _round_input(graph, layer, values)
        outputs.append(_integer_product(graph, layer, *rounded[grid]))
    return outputs


def write_linear(graph: Graph, layer: nn.Linear, values: str) -> str:
    return write_linears(graph, [layer], values)[0]


def _input_grid(layer: QuantLinear) -> object:
    if layer.quantization.gain:
        return layer
    if layer.quantization.mode == "dynamic":
        return None
    return float(layer.input_scale), float(layer.input_zero_point)


def _round_input(graph: Graph, layer: QuantLinear, values: str) -> list[str]:
    """The codes, their scale and their zero point."""
    if layer.quantization.gain:
        values = graph.op("Mul", values, layer.input_gain)
    if layer.quantization.mode == "dynamic":
        return graph.op_with_outputs(3, "DynamicQuantizeLinear", values)
    grid = [graph.value(layer.input_scale), graph.value(layer.input_zero_point.to(torch.uint8))]
    return [graph.op("QuantizeLinear", values, *grid), *grid]


def _integer_product(graph: Graph, layer: QuantLinear, codes: str, scale: str, zero: str) -> str:
    weight = layer.weight_codes().T.contiguous()
    weight_zero = torch.zeros(layer.out_features, dtype=torch.int8)
    if layer.quantization.mode == "static":
        product = graph.op(
            "MatMul",
            graph.op("DequantizeLinear", codes, scale, zero),
            graph.op("DequantizeLinear", weight, layer.weight_scale, weight_zero, axis=1),
        )
    else:
        sums = graph.op("MatMulInteger", codes, weight, zero, weight_zero)
        scales = graph.op("Mul", scale, layer.weight_scale)
        product = graph.op("Mul", graph.op("Cast", sums, to=TensorProto.FLOAT), scales)
    return graph.op("Add", product, layer.bias + layer.bias_shift)
