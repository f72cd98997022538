"""A second output for a finished graph: the novelty of the features that its head reads."""

import numpy as np
import onnx
from onnx import TensorProto

from vitedge.calibrate.novelty import BLANK_NOVELTY, BLANK_WEIGHT, TINY, NoveltyTest
from vitedge.export.graph import Graph
from vitedge.export.half import float32_layers
from vitedge.models.graphs.cleanup import rename_value
from vitedge.runtime.blank import DIFFERENCES, PAIRS, BlankTest, bar_levels, sample_points
from vitedge.runtime.inputs.preprocessing import Preprocessing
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
    model: onnx.ModelProto,
    test: NoveltyTest,
    blank: BlankTest,
    framing: Preprocessing,
    float_precision: str,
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
        of_pixels = graph.op("Mul", _is_blank(graph, blank, framing), BLANK_NOVELTY)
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


def add_blank_novelty(
    model: onnx.ModelProto, blank: BlankTest, framing: Preprocessing
) -> list[str]:
    """A blank frame then has a novelty above 1. Give the layers to keep in float32."""
    graph, earlier = Graph.extending(model, "blank"), f"{NOVELTY_NAME}/of_features"
    with graph.in_float32():
        novelty = graph.op("Mul", _is_blank(graph, blank, framing), BLANK_NOVELTY)
        if model.graph.output[1:]:
            del model.graph.output[1:]
            rename_value(model.graph, NOVELTY_NAME, earlier)
            graph.op("Add", earlier, novelty)
    graph.append_to(model, NOVELTY_NAME, 1)
    return float32_layers(graph.nodes)


def _is_blank(graph: Graph, blank: BlankTest, framing: Preprocessing) -> str:
    """1 or 0, as `runtime/blank.py` has it. Products take the means, and weigh them."""
    points, steps = sample_points(framing.size), 255 * np.repeat(framing.std, PAIRS)
    values = graph.op("Gather", graph.op("Flatten", INPUT_NAME), points, axis=1)
    values = graph.op("Mul", values, steps.astype(np.float32))
    apart = graph.op("Abs", graph.op("MatMul", DIFFERENCES, values))
    if framing.mode == "contain":
        from_bars = graph.op("Abs", graph.op("Sub", values, bar_levels(framing)))
        least = graph.reduce("ReduceMin", from_bars, 1)
        apart = graph.op("Mul", apart, _as_float(graph, graph.op("Greater", least, 1.0)))
    samples = graph.op("Flatten", graph.op("Concat", apart, graph.slice(values, 1, 0, 1), axis=1))
    counts = np.array([3, 3, 1, 1, 1]) * PAIRS
    means = graph.op("MatMul", samples, np.repeat(np.eye(5) / counts, counts, 0).astype(np.float32))
    offsets = np.concatenate([[0, 0], 255 * np.array(framing.mean)])

    def holds_any(weights: np.ndarray, limits: np.ndarray) -> str:
        sides = graph.op("MatMul", means, np.ascontiguousarray(weights.T, np.float32))
        is_below = graph.op("Less", sides, (limits - weights @ offsets).astype(np.float32))
        return graph.reduce("ReduceMax", _as_float(graph, is_below), 1)

    is_void, is_plain, is_off_colour = (holds_any(*each) for each in blank.inequalities())
    return graph.op("Max", is_void, graph.op("Mul", is_plain, is_off_colour))


def _as_float(graph: Graph, values: str) -> str:
    return graph.op("Cast", values, to=TensorProto.FLOAT)


def _features(model: onnx.ModelProto, graph: Graph) -> str:
    return graph.op("Flatten", _as_float(graph, features_in(model.graph)))
