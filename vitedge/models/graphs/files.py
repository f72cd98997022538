"""An ONNX graph's file and its two ends, and tidying one that was traced."""

import copy
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data

from vitedge.runtime.backends.onnxruntime_backend import open_session, session_options
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME, WEIGHTS_SUFFIX

# What a graph may end with, which our runtime applies itself.
ACTIVATIONS = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Sigmoid": "sigmoid"}
ROUNDINGS = "QuantizeLinear", "DequantizeLinear"
RESHAPES = "Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Cast"
MAX_FILE_BYTES = 2**31 - 2**24
EACH_IMAGE = "each_image"
# Every graph is first written at this opset, in float32.
OPSET = 17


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
    values = values_of(model, sorted(names), pixels)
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


def append_node(
    graph: onnx.GraphProto, name: str, operator: str, *constants: np.ndarray, **settings: Any
) -> None:
    """It reads the graph's output and then the `constants`, and gives the new output."""
    rename_value(graph, OUTPUT_NAME, given := f"{name}.input")
    names = [f"{name}.{at}" for at in range(len(constants))]
    graph.initializer.extend(map(numpy_helper.from_array, constants, names))
    graph.node.append(helper.make_node(operator, [given, *names], [OUTPUT_NAME], name, **settings))


def values_of(
    model: onnx.ModelProto, names: list[str], pixels: np.ndarray
) -> dict[str, np.ndarray]:
    """Inner values, which are outputs only for as long as the model is being written."""
    outputs, count = model.graph.output, len(model.graph.output)
    outputs.extend(onnx.ValueInfoProto(name=name) for name in names)
    file = model.SerializeToString()
    del outputs[count:]
    session = open_session(file, session_options(None))
    return dict(zip(names, session.run(names, {INPUT_NAME: pixels}), strict=True))


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


def set_ends(
    graph: onnx.GraphProto,
    size: tuple[int, int],
    shape: Sequence[int | None],
    batch: int | str = "batch",
) -> None:
    real = onnx.TensorProto.FLOAT
    del graph.input[:], graph.output[:]
    graph.input.append(helper.make_tensor_value_info(INPUT_NAME, real, [batch, 3, *size]))
    graph.output.append(helper.make_tensor_value_info(OUTPUT_NAME, real, [batch, *shape]))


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


def save_graph(model: onnx.ModelProto, path: Path) -> None:
    """`model` is changed, and is of no further use."""
    is_dynamic = any(node.op_type == "DynamicQuantizeLinear" for node in model.graph.node)
    # Another tool's file may take one image only, or be too old for these operators.
    if is_dynamic and batch_of(model) != 1 and opset_of(model) >= 13:
        _take_images_in_turn(model.graph)
    _move_large_weights(model, path)
    path.write_bytes(model.SerializeToString())


def read_graph(path: Path, with_large_weights: bool = False) -> onnx.ModelProto:
    model = onnx.load(path, load_external_data=with_large_weights)
    graph = model.graph
    for scan in [node for node in graph.node if node.name == EACH_IMAGE]:
        body, ends = scan.attribute[0].g, {each.name for each in (*graph.input, *graph.output)}
        names = {_of_one(name): name for name in ends}
        nodes = [_renamed(node, names) for node in body.node]
        graph.ClearField("node")
        graph.node.extend(nodes)
        _take_out(graph, lambda tensor: tensor.name == _of_one("axis"))
        graph.initializer.extend(body.initializer)
    return model


def _take_images_in_turn(graph: onnx.GraphProto) -> None:
    """A dynamic range spans the whole batch, so that each image would change the others' rounding.

    ONNX Runtime has no fast kernel for a range for each image, and so a Scan gives it one by one.
    """
    ends, axis = [*graph.input, *graph.output], _of_one("axis")
    names = {each.name: _of_one(each.name) for each in ends}
    inner = [onnx.ValueInfoProto(name=names[each.name], type=each.type) for each in ends]
    for each in inner:
        each.type.tensor_type.shape.dim[0].dim_value = 1
    nodes = [_renamed(node, names) for node in graph.node]
    # Each constant outside the body is passed in on every run. One inside it is held twice.
    small = _take_out(graph, lambda tensor: not _is_matrix(tensor))
    body = helper.make_graph(nodes, EACH_IMAGE, inner[:1], inner[1:], small)
    given, *found = (f"{each.name}/in_turn" for each in ends)
    graph.initializer.append(helper.make_tensor(axis, onnx.TensorProto.INT64, [1], [1]))
    graph.ClearField("node")
    graph.node.append(helper.make_node("Unsqueeze", [ends[0].name, axis], [given]))
    graph.node.append(
        helper.make_node("Scan", [given], found, EACH_IMAGE, body=body, num_scan_inputs=1)
    )
    for stacked, output in zip(found, graph.output, strict=True):
        graph.node.append(helper.make_node("Squeeze", [stacked, axis], [output.name]))


def _take_out(
    graph: onnx.GraphProto, is_wanted: Callable[[onnx.TensorProto], bool]
) -> list[onnx.TensorProto]:
    places = [at for at, tensor in enumerate(graph.initializer) if is_wanted(tensor)]
    return [graph.initializer.pop(at) for at in reversed(places)][::-1]


def _is_matrix(tensor: onnx.TensorProto) -> bool:
    return sum(side > 1 for side in tensor.dims) > 1


def _of_one(name: str) -> str:
    return f"{EACH_IMAGE}/{name}"


def _renamed(node: onnx.NodeProto, names: dict[str, str]) -> onnx.NodeProto:
    node = copy.deepcopy(node)
    for side in (node.input, node.output):
        side[:] = [names.get(name, name) for name in side]
    return node


def _move_large_weights(model: onnx.ModelProto, path: Path) -> None:
    """Past the 2 GiB that one file holds, the matrices go to a file beside it.

    That is named by its hash, so the graph's own hash still stands for all of the model.
    """
    stored = (tensor for tensor in model.graph.initializer if tensor.HasField("raw_data"))
    matrices = list(filter(_is_matrix, stored))
    if matrices and sum(map(_bytes_of, model.graph.initializer)) > MAX_FILE_BYTES:
        digest = hashlib.sha256()
        for tensor in matrices:
            digest.update(tensor.raw_data)
        name = digest.hexdigest()[:16] + WEIGHTS_SUFFIX
        with path.with_name(name).open("wb") as file:
            for tensor in matrices:
                set_external_data(tensor, name, file.tell(), file.write(tensor.raw_data))
                tensor.ClearField("raw_data")


def _bytes_of(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
