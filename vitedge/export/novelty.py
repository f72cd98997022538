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
    model: onnx.ModelProto, test: NoveltyTest, variogram: Variogram
) -> list[str]:
    """Give the new layers, which a builder must keep in float32."""
    graph = Graph.extending(model, NOVELTY_NAME)

    def nearest(prototypes: np.ndarray) -> str:
        products = graph.op("MatMul", direction, np.ascontiguousarray(prototypes.T, np.float32))
        return graph.reduce("ReduceMax", products, 1)

    with graph.in_float32():
        features = _features(model, graph)
        squares = graph.reduce("ReduceSum", graph.op("Mul", features, features), 1)
        direction = graph.op("Div", features, graph.op("Sqrt", graph.op("Add", squares, TINY)))
        familiar = nearest(test.prototypes)
        gap = graph.op("Relu", graph.op("Sub", nearest(test.blanks), familiar))
        penalty = graph.op("Mul", gap, BLANK_WEIGHT)
        distance = graph.op("Add", graph.op("Sub", 1.0, familiar), penalty)
        of_pixels = graph.op("Mul", _is_blank(graph, variogram), BLANK_NOVELTY)
        graph.op("Add", graph.op("Div", distance, test.threshold), of_pixels)
    graph.append_to(model, NOVELTY_NAME, 1)
    return float32_layers(graph.nodes)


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
