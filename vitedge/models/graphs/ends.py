"""The input and the output of an ONNX graph that vitedge did not write."""

import onnx
from onnx import helper

from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME

# What a graph may end with, which our runtime applies itself.
ACTIVATIONS = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Sigmoid": "sigmoid"}
ROUNDINGS = "QuantizeLinear", "DequantizeLinear"
RESHAPES = "Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Cast"


def set_ends(
    graph: onnx.GraphProto, size: tuple[int, int], width: int | None, batch: int | str = "batch"
) -> None:
    real = onnx.TensorProto.FLOAT
    del graph.input[:], graph.output[:]
    graph.input.append(helper.make_tensor_value_info(INPUT_NAME, real, [batch, 3, *size]))
    graph.output.append(helper.make_tensor_value_info(OUTPUT_NAME, real, [batch, width]))


def drop_last_activation(graph: onnx.GraphProto) -> str | None:
    """Make its first output logits, and say what they went through."""
    producers, name = {each.output[0]: each for each in graph.node}, graph.output[0].name
    roundings = []
    while (node := producers.get(name)) and node.op_type in (*RESHAPES, *ROUNDINGS):
        roundings += [node] * (node.op_type in ROUNDINGS)
        name = node.input[0]
    if not node or (found := ACTIVATIONS.get(node.op_type.removeprefix("QLinear"))) is None:
        return None
    # The grid of the probabilities would not suit the logits.
    for rounding in roundings:
        _replace(rounding, "Identity", 1)
    _replace(
        node, *(("DequantizeLinear", 3) if node.op_type.startswith("QLinear") else ("Identity", 1))
    )
    return found


def _replace(node: onnx.NodeProto, operator: str, inputs: int) -> None:
    node.op_type, node.domain = operator, ""
    del node.input[inputs:], node.attribute[:]


def opset_of(model: onnx.ModelProto) -> int:
    return int(next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx")))


def batch_of(model: onnx.ModelProto) -> str | int:
    batch = model.graph.input[0].type.tensor_type.shape.dim[0]
    return str(batch.dim_param) or int(batch.dim_value)
