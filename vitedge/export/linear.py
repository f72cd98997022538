"""Linear layers as standard ONNX operators, in the patterns that engines fuse."""

import numpy as np
from onnx import TensorProto, helper
from torch import Tensor, nn
from torch.nn import functional

from vitedge.export.graph import ORT_DOMAIN, Graph
from vitedge.export.int4 import write_packed
from vitedge.quant.grouped import GroupedLinear
from vitedge.quant.linear import QuantLinear

# MatMulNBits may then round its input to INT8 by groups, which is faster than float.
INT8_KERNEL = 4
# The first ONNX Runtime whose MatMulNBits takes 8 bits.
FIRST_WITH_8_BITS = "1.22"
CODE_TYPES = {"uint8": TensorProto.UINT8, "int8": TensorProto.INT8, "fp8": TensorProto.FLOAT8E4M3FN}


def write_linears(graph: Graph, layers: list[nn.Linear], values: str) -> list[str]:
    """Layers that read the same `values`. Those with one input grid share its rounding."""
    rounded: dict[object, list[str]] = {}
    outputs = []
    for layer in layers:
        if isinstance(layer, GroupedLinear):
            outputs.append(_grouped_product(graph, layer, values))
            continue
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
    scheme = layer.quantization.scheme
    zero = _codes(layer.input_zero_point, scheme.activations)
    grid = [graph.value(layer.input_scale), graph.value(zero)]
    return [graph.op("QuantizeLinear", values, *grid), *grid]


def _codes(values: Tensor, kind: str) -> np.ndarray:
    return values.detach().numpy().astype(helper.tensor_dtype_to_np_dtype(CODE_TYPES[kind]))


def _stored(graph: Graph, layer: QuantLinear) -> str:
    scheme, codes = layer.quantization.scheme, layer.weight_codes().T.contiguous()
    if scheme.weights != "int4" or scheme.symmetric:
        return graph.value(_codes(codes, scheme.precision))
    return write_packed(graph, _codes(codes, "int8"))


def _integer_product(graph: Graph, layer: QuantLinear, codes: str, scale: str, zero: str) -> str:
    precision = layer.quantization.scheme.precision
    weight = _stored(graph, layer)
    weight_scale = layer.weight_scale[0] if precision == "fp8" else layer.weight_scale
    weight_zero = _codes(0 * weight_scale, precision)
    if layer.quantization.mode == "static":
        values = graph.op("DequantizeLinear", codes, scale, zero)
        weight = graph.op("DequantizeLinear", weight, weight_scale, weight_zero, axis=1)
        product = graph.op("MatMul", values, weight)
    else:
        sums = graph.op("MatMulInteger", codes, weight, zero, weight_zero)
        scales = graph.op("Mul", scale, weight_scale)
        product = graph.op("Mul", graph.op("Cast", sums, to=TensorProto.FLOAT), scales)
    return graph.op("Add", product, layer.bias + layer.bias_shift)


def _grouped_product(graph: Graph, layer: GroupedLinear, values: str) -> str:
    """Standard operators would have the weights unpacked to float, and so save no memory."""
    bits, codes, zeros = layer.quantization.scheme.bits, layer.codes, layer.zero_points

    def product(codes: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> str:
        groups = scales.shape[1]
        codes = functional.pad(codes, (0, groups * layer.group - layer.in_features))
        return graph.op(
            "MatMulNBits",
            values,
            _packed(codes, bits).reshape(layer.out_features, groups, -1),
            scales,
            _packed(zeros, bits),
            domain=ORT_DOMAIN,
            K=layer.in_features,
            N=layer.out_features,
            bits=bits,
            block_size=layer.group,
            accuracy_level=INT8_KERNEL,
        )

    if bits == 8 and graph.has_only_4_bits:
        high = product(codes // 16, 16 * layer.scales, zeros // 16, 4)
        whole = graph.op("Add", high, product(codes % 16, layer.scales, zeros % 16, 4))
    else:
        whole = product(codes, layer.scales, zeros, bits)
    return graph.op("Add", whole, layer.bias + layer.bias_shift)


def _packed(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes
    even = functional.pad(codes, (0, codes.shape[1] % 2))
    return even[:, ::2] + 16 * even[:, 1::2]
