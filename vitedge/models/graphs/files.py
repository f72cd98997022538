"""Writing an ONNX graph to its file, and reading it back as it was given."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path

import onnx
from onnx import helper
from onnx.external_data_helper import set_external_data

from vitedge.models.graphs.ends import batch_of, opset_of
from vitedge.runtime.manifest import WEIGHTS_SUFFIX

MAX_FILE_BYTES = 2**31 - 2**24
EACH_IMAGE = "each_image"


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
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for side in (copy.input, copy.output):
        side[:] = [names.get(name, name) for name in side]
    return copy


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
