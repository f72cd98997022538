"""Rewriting a float32 graph of our opset into the form that a GPU target wants."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from vitedge.export.graph import Graph
from vitedge.export.half import mark_norms, to_half
from vitedge.models.graphs.cleanup import attributes, replace_nodes
from vitedge.quant.rules import GraphRules

Constants = dict[str, TensorProto]
# Writes what takes a node's place, and gives its output. None leaves the node as it is.
Rewrite = Callable[[Graph, onnx.NodeProto, Constants], str | None]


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
