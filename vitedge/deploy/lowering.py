"""Rewriting a float32 graph into the form that a GPU wants: its opset, and half precision."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from vitedge.deploy.graph import FLOAT32_MARK, Constants, Graph
from vitedge.deploy.presets import GraphRules
from vitedge.models.graphs.files import attributes, replace_nodes
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME

# Writes what takes a node's place, and gives its output. None leaves the node as it is.
Rewrite = Callable[[Graph, onnx.NodeProto, Constants], str | None]
HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
HALF_LIMIT = float(np.finfo(np.float16).max)
SUMS = ("ReduceMean", "ReduceSum")
SUMS_OF_SQUARES = ("ReduceL2", "ReduceSumSquare")
# What a norm passes through before it divides something, and is small again.
WITHIN_NORM = (*SUMS, "Add", "Sqrt", "Clip", "Max", "Expand")
ARITHMETIC = (*SUMS, *SUMS_OF_SQUARES, "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "MatMul")
# Shapes, axes and the like are smaller than this, and inference needs their values.
LARGEST_KEPT = 64


def lower(model: onnx.ModelProto, rules: GraphRules) -> None:
    graph = model.graph
    _lift_constants(graph)
    for applies, rewrite in (
        (not rules.layer_norm, _spell_out_layer_norm),
        (rules.weakly_typed, _float_weights),
        (rules.opset < 14, _to_opset_13),
        (rules.opset >= 18, _to_opset_18),
    ):
        if applies:
            rewrite_nodes(graph, rewrite)
    model.opset_import[0].version = rules.opset
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)
    mark_norms(graph)
    if rules.half and not rules.weakly_typed:
        to_half(model)


def rewrite_nodes(graph: onnx.GraphProto, rewrite: Rewrite) -> None:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    written = Graph()
    for node in graph.node:
        # trtexec's lists of layers are split at colons and commas.
        written.scope = node.name.replace(":", "_").replace(",", "_")
        if rewrite(written, node, constants):
            written.nodes[-1].output[0] = node.output[0]
        else:
            written.nodes.append(node)
    while written.initializers:
        graph.initializer.append(written.initializers.pop())
    replace_nodes(graph, written.nodes)


def _lift_constants(graph: onnx.GraphProto) -> None:
    """Old parsers want an initializer wherever they want a constant."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    kept = []
    for node in graph.node:
        value = attributes(node).get("value") if node.op_type == "Constant" else None
        value = constants.get(node.input[0]) if node.op_type == "Identity" else value
        if value is None:
            kept.append(node)
            continue
        graph.initializer.append(value)
        graph.initializer[-1].name = node.output[0]
        constants[node.output[0]] = graph.initializer[-1]
    replace_nodes(graph, kept)


def _spell_out_layer_norm(graph: Graph, node: onnx.NodeProto, _: Constants) -> str | None:
    settings = attributes(node)
    if node.op_type != "LayerNormalization" or settings.get("axis", -1) >= 0:
        return None
    values, weight, *bias = node.input
    axes = list(range(settings.get("axis", -1), 0))
    with graph.in_float32():
        centred = graph.op("Sub", values, graph.op("ReduceMean", values, axes=axes))
        variance = graph.op("ReduceMean", graph.op("Pow", centred, 2.0), axes=axes)
        spread = graph.op("Sqrt", graph.op("Add", variance, settings.get("epsilon", 1e-5)))
        normed = graph.op("Div", centred, spread)
    scaled = graph.op("Mul", normed, weight)
    return graph.op("Add", scaled, *bias) if bias else scaled


def _float_weights(graph: Graph, node: onnx.NodeProto, constants: Constants) -> str | None:
    """TensorRT 8 refuses INT8 initializers. These floats round back to the very same codes."""
    if node.op_type != "DequantizeLinear" or node.input[0] not in constants:
        return None
    codes, scale = (numpy_helper.to_array(constants[name]) for name in node.input[:2])
    axis = attributes(node)["axis"]
    weight = codes * np.expand_dims(scale, [each for each in range(codes.ndim) if each != axis])
    rounded = graph.op("QuantizeLinear", weight, *node.input[1:], axis=axis)
    return graph.op("DequantizeLinear", rounded, *node.input[1:], axis=axis)


def _to_opset_13(graph: Graph, node: onnx.NodeProto, _: Constants) -> str | None:
    if node.op_type == "HardSwish":
        gate = graph.op("HardSigmoid", node.input[0], alpha=1 / 6, beta=0.5)
        return graph.op("Mul", node.input[0], gate)
    for item in list(node.attribute):
        if item.name in ("allowzero", "training_mode") and not item.i:
            node.attribute.remove(item)
    return None


def _to_opset_18(graph: Graph, node: onnx.NodeProto, _: Constants) -> None:
    """ONNX's own converter copies the weights twice, and refuses FP8 ones at the older opset."""
    if node.op_type == "Split" and len(node.input) == 1:
        node.attribute.append(helper.make_attribute("num_outputs", len(node.output)))
    for item in list(node.attribute):
        if node.op_type.startswith("Reduce") and item.name == "axes":
            node.input.append(graph.value(list(item.ints)))
            node.attribute.remove(item)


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
