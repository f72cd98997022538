"""Writing an ONNX graph node by node, and its linear layers in the patterns that engines fuse.

Values are passed around by name. A CPU's 4-bit weights lie two to a byte, and are spread to INT8
once, as the file loads.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torch.nn import functional

from vitedge.models.graphs.files import OPSET, attributes, batch_of, opset_of
from vitedge.models.quantization import INT4_LIMIT, GroupedLinear, QuantLinear
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME
from vitedge.version import __version__

Operand = str | Tensor | np.ndarray | float | Sequence[int]
# In the doc string of a node that must not be computed in half precision.
FLOAT32_MARK = "float32"
ORT_DOMAIN = "com.microsoft"
# MatMulNBits may then round its input to INT8 by groups, which is faster than float.
INT8_KERNEL = 4
# The first ONNX Runtime whose MatMulNBits takes 8 bits.
FIRST_WITH_8_BITS = "1.22"
CODE_TYPES = {"uint8": TensorProto.UINT8, "int8": TensorProto.INT8, "fp8": TensorProto.FLOAT8E4M3FN}
Constants = dict[str, TensorProto]


class Graph:
    """`scope` starts the names of new nodes, so that a profile or an error shows the layer.

    If it `has_only_4_bits`, grouped weights of 8 are written as two halves, which older engines
    run.
    """

    def __init__(self, opset: int = OPSET, has_only_4_bits: bool = False) -> None:
        self.scope, self._opset, self.has_only_4_bits = "", opset, has_only_4_bits
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._uses = Counter[str]()
        self._mark: str | None = None

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        self._mark = FLOAT32_MARK
        yield
        self._mark = None

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        return self.op_with_outputs(1, kind, *operands, **attributes)[0]

    def op_with_outputs(
        self, count: int, kind: str, *operands: Operand, **attributes: Any
    ) -> list[str]:
        name = self._free_name(kind)
        inputs = [self.value(operand) for operand in operands]
        outputs = [f"{name}:{index}" for index in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, name, self._mark, **attributes))
        return outputs

    def value(self, operand: Operand) -> str:
        """A name as it is; anything else as a new constant. Floats are float32, lists int64."""
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Tensor):
            array = operand.detach().numpy()
        elif isinstance(operand, np.ndarray):
            array = operand
        else:
            array = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
        self.initializers.append(numpy_helper.from_array(array, self._free_name("constant")))
        return self.initializers[-1].name

    def slice(self, values: str, axis: int, start: int, end: int) -> str:
        return self.op("Slice", values, [start], [end], [axis])

    def transpose(self, values: str, *order: int) -> str:
        return self.op("Transpose", values, perm=order)

    def as_float(self, values: str) -> str:
        return self.op("Cast", values, to=TensorProto.FLOAT)

    def reduce(self, kind: str, values: str, axis: int) -> str:
        """Opset 13 made the axes an input of ReduceSum, and opset 18 of the others."""
        if self._opset >= (13 if kind == "ReduceSum" else 18):
            return self.op(kind, values, [axis])
        return self.op(kind, values, axes=[axis])

    @classmethod
    def extending(cls, model: onnx.ModelProto, scope: str) -> Self:
        """For nodes that are to be added to a finished `model`."""
        graph = cls(opset_of(model))
        graph.scope = scope
        return graph

    def append_to(self, model: onnx.ModelProto, output: str, *sides: int | None) -> None:
        """The last node's value becomes one more `output` of the `model`."""
        self.nodes[-1].output[0] = output
        model.graph.node.extend(self.nodes)
        model.graph.initializer.extend(self.initializers)
        real, shape = onnx.TensorProto.FLOAT, [batch_of(model), *sides]
        model.graph.output.append(helper.make_tensor_value_info(output, real, shape))

    def finish(self, image_size: tuple[int, int], *shape: int) -> onnx.ModelProto:
        """The model whose logits are the last node's output."""
        self.nodes[-1].output[0] = OUTPUT_NAME
        real = onnx.TensorProto.FLOAT
        graph = helper.make_graph(
            self.nodes,
            "vitedge",
            [helper.make_tensor_value_info(INPUT_NAME, real, ["batch", 3, *image_size])],
            [helper.make_tensor_value_info(OUTPUT_NAME, real, ["batch", *shape])],
        )
        model = helper.make_model_gen_version(
            graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="vitedge",
            producer_version=__version__,
        )
        if any(node.domain == ORT_DOMAIN for node in self.nodes):
            model.opset_import.append(helper.make_opsetid(ORT_DOMAIN, 1))
        # Moved one by one and last, so that the weights are never held three times over.
        while self.initializers:
            model.graph.initializer.append(self.initializers.pop())
        return model

    def _free_name(self, kind: str) -> str:
        name = f"{self.scope}/{kind}"
        self._uses[name] += 1
        return f"{name}_{self._uses[name]}"


def write_linears(graph: Graph, layers: list[nn.Linear], values: str) -> list[str]:
    """Layers that read the same `values`. Those with one input grid share its rounding."""
    rounded: dict[object, list[str]] = {}
    outputs = []
    for layer in layers:
        if isinstance(layer, GroupedLinear):
            outputs.append(_grouped_product(graph, layer, values))
        elif isinstance(layer, QuantLinear):
            grid = _input_grid(layer)
            if grid not in rounded:
                rounded[grid] = _round_input(graph, layer, values)
            outputs.append(_integer_product(graph, [layer], *rounded[grid]))
        else:
            product = graph.op("MatMul", values, layer.weight.T.contiguous())
            outputs.append(graph.op("Add", product, layer.bias))
    return outputs


def write_joined(graph: Graph, layers: Sequence[nn.Linear], values: str) -> str | None:
    """Their outputs side by side, from one product, if they all round `values` at run time.

    ONNX Runtime then fuses that rounding into the product, and starts its threads only once.
    """
    dynamic = [x for x in layers if isinstance(x, QuantLinear) and _input_grid(x) is None]
    if len(dynamic) < len(layers):
        return None
    return _integer_product(graph, dynamic, *_round_input(graph, dynamic[0], values))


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


def _stored(graph: Graph, layers: Sequence[QuantLinear]) -> str:
    scheme = layers[0].quantization.scheme
    codes = torch.cat([layer.weight_codes() for layer in layers]).T.contiguous()
    if scheme.weights != "int4" or scheme.symmetric:
        return graph.value(_codes(codes, scheme.precision))
    return write_packed(graph, _codes(codes, "int8"))


def _integer_product(
    graph: Graph, layers: Sequence[QuantLinear], codes: str, scale: str, zero: str
) -> str:
    form, weight = layers[0].quantization, _stored(graph, layers)
    weight_scale = torch.cat([layer.weight_scale for layer in layers])
    weight_scale = weight_scale[0] if form.scheme.precision == "fp8" else weight_scale
    weight_zero = _codes(0 * weight_scale, form.scheme.precision)
    if form.mode == "static":
        values = graph.op("DequantizeLinear", codes, scale, zero)
        weight = graph.op("DequantizeLinear", weight, weight_scale, weight_zero, axis=1)
        product = graph.op("MatMul", values, weight)
    else:
        sums = graph.op("MatMulInteger", codes, weight, zero, weight_zero)
        scales = graph.op("Mul", scale, weight_scale)
        product = graph.op("Mul", graph.as_float(sums), scales)
    return graph.op("Add", product, torch.cat([each.bias + each.bias_shift for each in layers]))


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


def write_packed(graph: Graph, codes: np.ndarray) -> str:
    """The first half of the rows has the low bits."""
    rows = len(codes)
    even = np.concatenate([codes + 8, np.zeros_like(codes[: rows % 2])]).astype(np.uint8)
    low, high = np.split(even, 2)
    # In 32 bits, as ONNX Runtime has no 8-bit Div or Sub before 1.21.
    pairs, sixteen = graph.op("Cast", low + 16 * high, to=TensorProto.INT32), np.array(16, np.int32)
    halves = graph.op("Mod", pairs, sixteen), graph.op("Div", pairs, sixteen)
    spread = graph.slice(graph.op("Concat", *halves, axis=0), 0, 0, rows)
    return graph.op("Cast", graph.op("Sub", spread, np.array(8, np.int32)), to=TensorProto.INT8)


def pack_weights(graph: Graph, node: onnx.NodeProto, constants: Constants) -> str | None:
    """A rewrite of a traced graph, whose depthwise and first layers keep their 8 bits."""
    if node.op_type != "DequantizeLinear" or node.input[0] not in constants:
        return None
    codes = numpy_helper.to_array(constants[node.input[0]])
    if codes.ndim < 2 or np.abs(codes).max() > INT4_LIMIT:
        return None
    return graph.op(node.op_type, write_packed(graph, codes), *node.input[1:], **attributes(node))
