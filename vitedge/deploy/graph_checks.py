"""Checking a graph before it is built or run: for TensorRT, and for a CPU's integer kernels.

Some of these faults would not stop a build, and would give an engine that is quietly wrong.
"""

import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from vitedge.deploy.lowering import element_types, sums_of_squares
from vitedge.deploy.presets import parser_of
from vitedge.models.graphs.files import attributes, opset_of, read_graph
from vitedge.runtime.backends.onnxruntime_backend import ENGINE_NAME, open_session, session_options
from vitedge.runtime.machine import parse_version
from vitedge.runtime.manifest import external_weights
from vitedge.support.messages import VitedgeError, first_line

MAX_TOP_K = 3840
QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
CODE_TYPES = {TensorProto.INT8: "int8", TensorProto.FLOAT8E4M3FN: "fp8"}
INTEGER_KERNELS = (
    "DynamicQuantizeMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "QGemm",
    "QLinearConv",
    "QLinearMatMul",
)


def lint(model: onnx.ModelProto, version: str, precisions: Collection[str]) -> list[str]:
    """One line for each fault, which names its node."""
    linter = _Linter(model, version, precisions)
    faults = [_at(node, fault) for node in model.graph.node for fault in linter.faults(node)]
    if (opset := opset_of(model)) > linter.parser.opset:
        faults.insert(0, f"the graph has opset {opset}, and {linter.parser.opset} is the highest")
    return faults or _type_faults(model)


def _at(node: onnx.NodeProto, fault: str) -> str:
    return f"node '{node.name or node.output[0]}' ({node.op_type}) {fault}"


def _type_faults(model: onnx.ModelProto) -> list[str]:
    try:
        types = element_types(model)
    except onnx.shape_inference.InferenceError as error:
        return [f"types or shapes do not fit: {first_line(error)}"]
    return [
        _at(node, "sums squares in half precision, which overflows from 256 up")
        for node in sums_of_squares(model.graph)
        if types.get(node.input[0]) == TensorProto.FLOAT16
    ]


class _Linter:
    def __init__(self, model: onnx.ModelProto, version: str, precisions: Collection[str]) -> None:
        self.parser, self._precisions = parser_of(version), precisions
        self._is_old = parse_version(version) < (10,)
        nodes = model.graph.node
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        literals = (node for node in nodes if node.op_type == "Constant")
        self._constants |= {node.output[0]: node.attribute[0].t for node in literals}
        layers = (node for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul"))
        self._weight_of = {node.input[1]: node for node in layers}

    def faults(self, node: onnx.NodeProto) -> Iterator[str]:
        if node.domain not in ("", "ai.onnx"):
            yield f"is from {node.domain}, and would need a plugin"
        elif node.op_type not in self.parser.operators:
            yield "is not an operator that this version imports"
        elif attributes(node).get("reduction", b"none") != b"none":
            yield "has a reduction, which TensorRT ignores or needs a plugin for"
        elif node.op_type == "TopK":
            count = self._value(node.input[1])
            if count is None or count.item() > MAX_TOP_K:
                yield f"needs a constant K of at most {MAX_TOP_K}"
        elif node.op_type in QUANTIZERS:
            yield from self._code_faults(node)
            yield from self._scale_faults(node)

    def _code_faults(self, node: onnx.NodeProto) -> Iterator[str]:
        stored = self._constants.get(node.input[0])
        zero = self._constants.get(node.input[2]) if len(node.input) > 2 else None
        if stored is not None and stored.data_type == TensorProto.INT32:
            yield "reads an integer bias, and biases must be float"
        elif zero is None:
            yield "needs a constant zero point"
        elif zero.data_type not in CODE_TYPES:
            yield f"uses {helper.tensor_dtype_to_np_dtype(zero.data_type)}, and not signed INT8"
        elif CODE_TYPES[zero.data_type] not in self._precisions:
            yield f"uses {CODE_TYPES[zero.data_type].upper()}, which this target lacks"
        elif numpy_helper.to_array(zero).astype(np.float32).any():
            yield "has a zero point that is not 0"
        elif self._is_old and stored is not None and stored.data_type in CODE_TYPES:
            yield "reads INT8 weights, where TensorRT 8 wants float ones behind a QuantizeLinear"

    def _scale_faults(self, node: onnx.NodeProto) -> Iterator[str]:
        scale = self._value(node.input[1])
        if scale is None or not (np.isfinite(scale) & (scale > 0)).all():
            yield "needs scales that are positive constants"
        elif scale.size > 1 and node.op_type == "DequantizeLinear":
            layer = self._weight_of.get(node.output[0])
            if layer is None:
                yield "scales an activation by channel"
                return
            axis = 0 if layer.op_type == "Conv" or attributes(layer).get("transB") else 1
            if attributes(node).get("axis") != axis:
                yield f"must name axis {axis}, which holds the output channels"

    def _value(self, name: str) -> np.ndarray | None:
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None


def count_integer_kernels(model_file: Path, convolutions: bool = True) -> int:
    """Every layer with integer weights must run on one, once optimised.

    Another engine's `convolutions` are rounded in other places, so this one says nothing of them.
    """
    graph = read_graph(model_file).graph
    zero_points = {node.input[3] for node in graph.node if node.op_type == "MatMulNBits"}
    constants = [tensor for tensor in graph.initializer if tensor.name not in zero_points]
    codes = onnx.TensorProto.INT8, onnx.TensorProto.UINT8
    ranks = (2, 3, 4) if convolutions else (2, 3)
    layers = sum(tensor.data_type in codes and len(tensor.dims) in ranks for tensor in constants)
    operators = optimised_operators(model_file) if layers else Counter()
    kernels = sum(operators[name] for name in INTEGER_KERNELS)
    kernels -= 0 if convolutions else operators["QLinearConv"]
    if kernels < layers:
        raise VitedgeError(
            f"{ENGINE_NAME} runs only {kernels} of the {layers} quantized layers on "
            "integer kernels, so INT8 would be slow. Upgrade onnxruntime, or do not quantize."
        )
    return kernels


def optimised_operators(model_file: Path) -> Counter[str]:
    """The operators that ONNX Runtime really runs for this file."""
    with tempfile.TemporaryDirectory() as folder:
        options = session_options(1)
        options.optimized_model_filepath = str(Path(folder, "optimised.onnx"))
        if external_weights(model_file):
            key = "session.optimized_model_external_initializers_file_name"
            options.add_session_config_entry(key, "optimised.weights")
        try:
            open_session(model_file, options)
        except Exception as error:  # its errors share no base class
            raise VitedgeError(
                f"{ENGINE_NAME} could not write its optimised graph ({first_line(error)}). "
                f"Check that {tempfile.gettempdir()} has room, or set TMPDIR."
            ) from error
        nodes = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
        inner = (x for node in nodes for each in node.attribute for x in each.g.node)
        return Counter(node.op_type for node in (*nodes, *inner))
