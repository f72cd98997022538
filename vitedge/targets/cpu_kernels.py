"""Checking that ONNX Runtime runs a CPU's INT8 file on integer kernels."""

import tempfile
from collections import Counter
from pathlib import Path

import onnx

from vitedge.models.graphs.files import read_graph
from vitedge.runtime.backends.onnxruntime_backend import ENGINE_NAME, open_session, session_options
from vitedge.runtime.manifest import external_weights
from vitedge.support.errors import VitedgeError, first_line

INTEGER_KERNELS = (
    "DynamicQuantizeMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "QGemm",
    "QLinearConv",
    "QLinearMatMul",
)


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
