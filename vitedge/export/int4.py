"""A CPU's 4-bit weights lie two to a byte, and are spread to INT8 once, as the file loads."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from vitedge.export.graph import Graph
from vitedge.export.lowering import Constants
from vitedge.models.graphs.cleanup import attributes
from vitedge.quant.scheme import INT4_LIMIT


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
