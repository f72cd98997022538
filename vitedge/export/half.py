"""Half precision, with float32 kept wherever half would overflow."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from vitedge.export.graph import FLOAT32_MARK
from vitedge.models.graphs.cleanup import replace_nodes
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME

HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
HALF_LIMIT = float(np.finfo(np.float16).max)
SUMS = ("ReduceMean", "ReduceSum")
SUMS_OF_SQUARES = ("ReduceL2", "ReduceSumSquare")
# What a norm passes through before it divides something, and is small again.
WITHIN_NORM = (*SUMS, "Add", "Sqrt", "Clip", "Max", "Expand")
ARITHMETIC = (*SUMS, *SUMS_OF_SQUARES, "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "MatMul")
# Shapes, axes and the like are smaller than this, and inference needs their values.
LARGEST_KEPT = 64


def sums_of_squares(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The first node of each norm that is spelled out. From 256 up, a square overflows in half."""
    summed = {node.input[0] for node in graph.node if node.op_type in SUMS}
    for node in graph.node:
        squares = node.op_type == "Pow" or (node.op_type == "Mul" and len(set(node.input)) == 1)
        if node.op_type in SUMS_OF_SQUARES or (squares and node.output[0] in summed):
            yield node


def mark_norms(graph: onnx.GraphProto) -> None:
    """Mark each for float32, from its squares to the node that uses it."""
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    waiting = list(sums_of_squares(graph))
    while waiting:
        for reader in readers[(node := waiting.pop()).output[0]]:
            if reader.doc_string != FLOAT32_MARK and reader.op_type in WITHIN_NORM:
                waiting.append(reader)
            reader.doc_string = FLOAT32_MARK
        node.doc_string = FLOAT32_MARK


def float32_layers(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    """The marked nodes that compute. A builder cannot pin one that gives integers."""
    marked = (node for node in nodes if node.doc_string == FLOAT32_MARK)
    return [node.name for node in marked if node.op_type in ARITHMETIC]


def to_half(model: onnx.ModelProto) -> None:
    """The input and the output stay float32."""
    graph = model.graph
    real = {name for name, kind in element_types(model).items() if kind == FLOAT}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    types: dict[str, int] = dict.fromkeys(real, FLOAT)
    from_pixels, nodes = {INPUT_NAME}, []

    def as_type(name: str, wanted: int) -> str:
        twin = f"{name}.{'half' if wanted == HALF else 'float'}"
        if name not in real or types[name] == wanted:
            return name
        if twin not in types and name in constants:
            values = numpy_helper.to_array(constants[name]).clip(-HALF_LIMIT, HALF_LIMIT)
            graph.initializer.append(numpy_helper.from_array(values.astype(np.float16), twin))
        elif twin not in types:
            nodes.append(helper.make_node("Cast", [name], [twin], twin, to=wanted))
        types[twin] = wanted
        return twin

    graph.node[-1].output[0] = last = f"{OUTPUT_NAME}.inner"
    real.add(last)
    for node in graph.node:
        if node.op_type != "Shape" and from_pixels.intersection(node.input):
            from_pixels.update(node.output)
        # What is worked out from shapes alone must stay exact.
        is_data = node.output[0] in from_pixels or node.op_type == "DequantizeLinear"
        wanted = HALF if is_data and node.doc_string != FLOAT32_MARK else FLOAT
        for place, name in enumerate(node.input):
            is_setting = node.op_type == "Resize" and place > 0
            node.input[place] = as_type(name, FLOAT if is_setting else wanted)
        if node.op_type == "Cast" and node.output[0] in real:
            next(item for item in node.attribute if item.name == "to").i = wanted
        types.update(dict.fromkeys(node.output, wanted))
        nodes.append(node)
    nodes.append(helper.make_node("Cast", [last], [OUTPUT_NAME], OUTPUT_NAME, to=FLOAT))
    replace_nodes(graph, nodes)


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    """It raises `InferenceError`, naming the node, where types or shapes do not fit together."""
    graph = model.graph
    weights = [tensor for tensor in graph.initializer if math.prod(tensor.dims) > LARGEST_KEPT]
    small = [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= LARGEST_KEPT]
    # As inputs, the weights are not copied.
    given = [helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights]
    outline = helper.make_graph(graph.node, graph.name, [*graph.input, *given], graph.output, small)
    small_model = helper.make_model(outline, opset_imports=model.opset_import)
    found = onnx.shape_inference.infer_shapes(small_model, check_type=True, strict_mode=True).graph
    values = [*found.input, *found.value_info, *found.output]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return types | {tensor.name: tensor.data_type for tensor in small}
