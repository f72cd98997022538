"""Ending a traced graph in a map of features, with its channels last, for a head to read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vitedge.models.graphs.files import (
    attributes,
    rename_value,
    replace_nodes,
    values_of,
    with_needed_nodes,
)
from vitedge.models.network import NoLinearHeadError
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME
from vitedge.support.messages import InputError

TO_LAST = [0, 2, 3, 1]
FINE_STRIDE, DILATED_STRIDE, ASPP_WIDTH = 8, 16, 128


def before_last_pool(model: onnx.ModelProto, name: str) -> bytes:
    """The graph as far as the map that it averages last, with the channels of that last."""
    if not (pools := [node for node in model.graph.node if node.op_type == "GlobalAveragePool"]):
        raise InputError(f"{name} averages no map of features. Choose a CNN, or a plain ViT.")
    return _ending_in(model, pools[-1].input[0], TO_LAST)


def channels_last(model: onnx.ModelProto) -> bytes:
    """All of one that gives a map."""
    rename_value(model.graph, OUTPUT_NAME, "map")
    model.graph.output[0].name = OUTPUT_NAME
    return _ending_in(model, "map", TO_LAST)


def before_last_convolution(model: onnx.ModelProto, name: str) -> bytes:
    """A segmenter's, without the layer that gives its logits."""
    if not (layers := [node for node in model.graph.node if node.op_type == "Conv"]):
        raise NoLinearHeadError(name)
    return _ending_in(model, layers[-1].input[0], TO_LAST)


def up_to_stride(model: onnx.ModelProto, pixels: np.ndarray, stride: int, name: str) -> bytes:
    """The same as far as its last map of that stride or less."""
    last = _last_map(model, pixels, stride, name)
    return _ending_in(model, last.name, last.to_last)


def with_lr_aspp(model: onnx.ModelProto, pixels: np.ndarray, name: str) -> bytes:
    """It ends in what the two classifiers of LR-ASPP (Howard et al., 2019) read, side by side.

    That is the map of stride 8, and the last one through a gate. The new layers are random.
    """
    _dilate_after(model, _last_map(model, pixels, DILATED_STRIDE, name).name)
    fine, coarse = (_last_map(model, pixels, x, name) for x in (FINE_STRIDE, 2 * DILATED_STRIDE))
    random, nodes = np.random.default_rng(0), [*model.graph.node]

    def add(operator: str, *inputs: str | np.ndarray, **settings: Any) -> str:
        names = [
            x if isinstance(x, str) else f"aspp.{len(nodes)}.{at}" for at, x in enumerate(inputs)
        ]
        for each, values in zip(names, inputs, strict=True):
            if isinstance(values, np.ndarray):
                model.graph.initializer.append(
                    numpy_helper.from_array(values.astype(np.float32), each)
                )
        own = f"aspp.{len(nodes)}"
        nodes.append(helper.make_node(operator, names, [own], own, **settings))
        return own

    def project(values: str, gain: float) -> str:
        weight = random.normal(0, gain / coarse.length, (ASPP_WIDTH, coarse.channels, 1, 1))
        pointwise = {key: [1, 1] for key in ("kernel_shape", "strides", "dilations")}
        return add("Conv", values, weight, np.zeros(ASPP_WIDTH), **pointwise)

    near, far = (
        x.name if x.to_last == TO_LAST else add("Transpose", x.name, perm=[0, 3, 1, 2])
        for x in (fine, coarse)
    )
    gate = add("Sigmoid", project(add("GlobalAveragePool", far), 0.1))
    gated = add("Mul", add("Relu", project(far, 2)), gate)
    factors = np.array([1, 1, *np.divide(fine.grid, coarse.grid)])
    enlarged = add(
        "Resize", gated, "", factors, mode="linear", coordinate_transformation_mode="half_pixel"
    )
    joined = add("Concat", near, enlarged, axis=1)
    replace_nodes(model.graph, nodes)
    return _ending_in(model, joined, TO_LAST)


@dataclass(frozen=True)
class _Map:
    """`to_last` puts its channels last. `length` is that of a usual vector of its features."""

    name: str
    to_last: list[int]
    grid: tuple[int, int]
    channels: int
    length: float


def _last_map(model: onnx.ModelProto, pixels: np.ndarray, stride: int, name: str) -> _Map:
    """Of that stride or less, and one that all later layers rest on."""
    names, (height, width) = _bottlenecks(model.graph), pixels.shape[2:]
    for value, found in reversed(values_of(model, names, pixels).items()):
        for order in (TO_LAST, [0, 1, 2, 3]) if found.ndim == 4 else ():
            _, rows, columns, channels = found.transpose(order).shape
            is_map = abs(rows * width - columns * height) < max(height, width) and rows <= height
            if is_map and rows >= max(height // stride, 2):
                length = float(np.sqrt(np.square(found).mean() * channels)) + 1e-6
                return _Map(value, order, (rows, columns), channels, length)
    raise InputError(f"{name} gives no map of features. Choose a CNN, or a plain ViT.")


def _dilate_after(model: onnx.ModelProto, value: str) -> None:
    """Later convolutions keep its resolution, as in DeepLab (Chen et al., 2015), if all can."""
    start = next(at for at, node in enumerate(model.graph.node) if value in node.output)
    later = model.graph.node[start + 1 :]
    layers = [(node, attributes(node)) for node in later if node.op_type == "Conv"]
    has_pools = any(node.op_type in ("MaxPool", "AveragePool") for node in later)
    if has_pools or any(side % 2 == 0 for _, x in layers for side in x["kernel_shape"]):
        return
    spacing = 1
    for node, given in (each for each in layers if len(each[1]["kernel_shape"]) == 2):
        gaps = [spacing * each for each in given["dilations"]]
        pads = [side // 2 * gap for side, gap in zip(given["kernel_shape"], gaps, strict=True)]
        spacing = max(spacing, *given["strides"])
        given |= {"strides": [1, 1], "dilations": gaps, "pads": 2 * pads}
        given.pop("auto_pad", None)
        del node.attribute[:]
        node.attribute.extend(helper.make_attribute(*each) for each in given.items())


def _bottlenecks(graph: onnx.GraphProto) -> list[str]:
    """The values that all of the image passes through, in order."""
    nodes = [node for node in graph.node if node.op_type != "Shape"]
    last_read = {name: at for at, node in enumerate(nodes) for name in node.input}
    alive, found = {INPUT_NAME}, list[str]()
    for at, node in enumerate(nodes):
        if alive.intersection(node.input):
            alive = {name for name in (*alive, *node.output) if last_read.get(name, -1) > at}
            found += alive if alive == {node.output[0]} else []
    return found


def _ending_in(model: onnx.ModelProto, value: str, order: list[int]) -> bytes:
    nodes = [node for node in model.graph.node if OUTPUT_NAME not in node.output]
    last = helper.make_node("Transpose", [value], [OUTPUT_NAME], perm=order)
    return bytes(with_needed_nodes(model, [*nodes, last]).SerializeToString())
