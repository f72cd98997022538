"""Tidying a traced ONNX graph, so that another library's model is timed at its best."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from vitedge.runtime.backends.onnxruntime_backend import open_session, session_options
from vitedge.runtime.manifest import INPUT_NAME


def fold_padding(model: onnx.ModelProto, pixels: np.ndarray) -> onnx.ModelProto:
    """Move zero padding into the convolution that follows it.

    TensorFlow-style models work their padding out from each feature map's size. That size is
    fixed, but an engine cannot see so, and copies every such map.
    """
    nodes = model.graph.node
    pads = {
        node.output[0]: node
        for node in nodes
        if node.op_type == "Pad" and attributes(node).get("mode", b"constant") == b"constant"
    }
    convs = [node for node in nodes if node.op_type == "Conv" and node.input[0] in pads]
    if not convs:
        return model
    names = {name for conv in convs for name in pads[conv.input[0]].input[1:] if name}
    values = _values_of(model, sorted(names), pixels)
    for conv in convs:
        source, *operands = filter(None, pads[conv.input[0]].input)
        amounts, *filling = (values[name] for name in operands)
        amounts = amounts.reshape(2, -1)
        if np.any(filling) or amounts[:, :2].any() or amounts.min() < 0:
            continue
        if attributes(conv).get("auto_pad", b"").startswith(b"SAME"):
            continue
        total = amounts[:, 2:].flatten() + attributes(conv).get("pads", 0)
        others = [item for item in conv.attribute if item.name not in ("pads", "auto_pad")]
        conv.ClearField("attribute")
        conv.attribute.extend([*others, helper.make_attribute("pads", total.tolist())])
        conv.input[0] = source
    return with_needed_nodes(model, nodes)


def name_global_pools(model: onnx.ModelProto) -> onnx.ModelProto:
    """A mean over a feature map's positions has faster kernels as a GlobalAveragePool."""
    for node in model.graph.node:
        if node.op_type == "ReduceMean" and attributes(node) == {"axes": [2, 3], "keepdims": 1}:
            node.op_type = "GlobalAveragePool"
            node.ClearField("attribute")
    return model


def with_needed_nodes(model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> onnx.ModelProto:
    """`model` with `nodes` in place of its own, less all that the outputs do not depend on."""
    graph = model.graph
    needed = {output.name for output in graph.output}
    kept = []
    for node in reversed(list(nodes)):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    constants = [tensor for tensor in graph.initializer if tensor.name in needed]
    graph = helper.make_graph(kept[::-1], graph.name, graph.input, graph.output, constants)
    return helper.make_model_gen_version(graph, opset_imports=model.opset_import)


def replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """In place, so that the weights are not copied. Those that no node reads are dropped."""
    nodes = copy.deepcopy(nodes)
    graph.ClearField("node")
    graph.node.extend(nodes)
    read = {name for node in nodes for name in node.input}
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name not in read:
            del graph.initializer[place]


def rename_value(graph: onnx.GraphProto, old: str, new: str) -> None:
    for names in (side for node in graph.node for side in (node.input, node.output)):
        names[:] = [new if name == old else name for name in names]
    for end in (*graph.input, *graph.output, *graph.value_info):
        end.name = new if end.name == old else end.name


def with_outputs(model: onnx.ModelProto, names: Iterable[str]) -> bytes:
    """The model's file, with those inner values as further outputs."""
    outputs = model.graph.output
    count = len(outputs)
    outputs.extend(onnx.ValueInfoProto(name=name) for name in names)
    file: bytes = model.SerializeToString()
    del outputs[count:]
    return file


def _values_of(
    model: onnx.ModelProto, names: list[str], pixels: np.ndarray
) -> dict[str, np.ndarray]:
    session = open_session(with_outputs(model, names), session_options(None))
    return dict(zip(names, session.run(names, {INPUT_NAME: pixels}), strict=True))


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}
