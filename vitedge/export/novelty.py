"""A second output for a finished graph: the novelty of the features that its head reads."""

import numpy as np
import onnx
from onnx import TensorProto

from vitedge.calibrate.novelty import BLANK_NOVELTY, BLANK_WEIGHT, TINY, NoveltyTest
from vitedge.calibrate.variogram import DIFFERENCES, PAIRS, Variogram
from vitedge.export.graph import Graph
from vitedge.export.half import float32_layers
from vitedge.runtime.manifest import INPUT_NAME, NOVELTY_NAME
from vitedge.runtime.output_kinds import EMBEDDING

PRODUCTS = "MatMul", "Gemm", "MatMulInteger", "MatMulNBits", "Conv"
# What may lie between a head's product and the logits.
AFTER_PRODUCT = (
    *("Reshape", "Flatten", "Squeeze", "Identity", "Cast"),
    *("Add", "Mul", "Div", "QuantizeLinear", "DequantizeLinear"),
)


def features_in(graph: onnx.GraphProto) -> str:
    """The name of what the last layer reads. Of an embedding, or with no such layer, its output."""
    output: str = graph.output[0].name
    producers = {name: node for node in graph.node for name in node.output}
    node = producers[output]
    while node.op_type in AFTER_PRODUCT and (made := [x for x in node.input if x in producers]):
        node = producers[made[0]]
    if output == EMBEDDING or node.op_type not in PRODUCTS:
        return output
    # That one reads codes, so take the floats that they were rounded from.
    reader = producers[node.input[0]] if node.op_type == "MatMulInteger" else node
    return str(reader.input[0])


def add_features_output(model: onnx.ModelProto) -> None:
    graph = Graph.extending(model, NOVELTY_NAME)
    _features(model, graph)
    graph.append_to(model, NOVELTY_NAME, None)


def add_novelty_output(
    model: onnx.ModelProto, test: NoveltyTest, variogram: Variogram, float_precision: str
) -> list[str]:
    """Give the new layers, which a builder must keep in float32."""
    graph = Graph.extending(model, NOVELTY_NAME)
    # OpenVINO narrows every layer to bfloat16, whatever the file says.
    nearest = _nearest_by_differences if float_precision == "bf16" else _nearest_by_products
    with graph.in_float32():
        features = _features(model, graph)
        squares = graph.reduce("ReduceSum", graph.op("Mul", features, features), 1)
        direction = graph.op("Div", features, graph.op("Sqrt", graph.op("Add", squares, TINY)))
        familiar = nearest(graph, direction, test.prototypes)
        gap = graph.op("Relu", graph.op("Sub", familiar, nearest(graph, direction, test.blanks)))
        distance = graph.op("Add", familiar, graph.op("Mul", gap, BLANK_WEIGHT))
        of_pixels = graph.op("Mul", _is_blank(graph, variogram), BLANK_NOVELTY)
        graph.op("Add", graph.op("Div", distance, test.threshold), of_pixels)
    graph.append_to(model, NOVELTY_NAME, 1)
    return float32_layers(graph.nodes)


def _nearest_by_products(graph: Graph, direction: str, prototypes: np.ndarray) -> str:
    """The least of 1 - d.p, for the direction d and each prototype p."""
    products = graph.op("MatMul", direction, np.ascontiguousarray(prototypes.T, np.float32))
    return graph.op("Sub", 1.0, graph.reduce("ReduceMax", products, 1))


def _nearest_by_differences(graph: Graph, direction: str, prototypes: np.ndarray) -> str:
    """The same, as (|d - p|^2 + 1 - |p|^2) / 2, which is slower but keeps small distances.

    Just below 1, bfloat16 has steps of 0.004, and a tight class has a threshold of less.
    """
    apart = graph.op("Sub", graph.op("Unsqueeze", direction, [1]), prototypes.astype(np.float32))
    # With a ReduceSum here, OpenVINO would choose other types for the model's own last layers.
    ones = np.ones((prototypes.shape[1], 1), np.float32)
    squares = graph.op("Flatten", graph.op("MatMul", graph.op("Mul", apart, apart), ones))
    offsets = (1 - np.square(prototypes).sum(1)).astype(np.float32)
    return graph.op("Mul", graph.reduce("ReduceMin", graph.op("Add", squares, offsets), 1), 0.5)


def _is_blank(graph: Graph, variogram: Variogram) -> str:
    """1 if the ratio is below the limit. One product takes both means, and weighs them."""
    values = graph.op("Gather", graph.op("Flatten", INPUT_NAME), variogram.points, axis=1)
    apart = graph.op("Abs", graph.op("MatMul", DIFFERENCES, values))
    if variogram.is_padded:
        least = graph.reduce("ReduceMin", graph.op("Abs", values), 1)
        counts = graph.op("Cast", graph.op("Greater", least, variogram.level), to=TensorProto.FLOAT)
        apart = graph.op("Mul", apart, counts)
    weights = np.repeat([-variogram.limit / PAIRS, 1 / PAIRS], PAIRS).astype(np.float32)
    excess = graph.op("MatMul", graph.op("Flatten", apart), weights[:, None])
    is_below = graph.op("Less", excess, variogram.limit * variogram.level)
    return graph.op("Cast", is_below, to=TensorProto.FLOAT)


def _features(model: onnx.ModelProto, graph: Graph) -> str:
    return graph.op("Flatten", graph.op("Cast", features_in(model.graph), to=TensorProto.FLOAT))
