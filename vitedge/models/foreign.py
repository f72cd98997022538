"""An ONNX file from another tool. It runs as it is, with only its two ends made like ours."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from vitedge.models.card import Card, Source, as_segmenter, new_card, read_activation
from vitedge.models.framing import usual_preprocessing
from vitedge.models.graphs.files import (
    append_node,
    drop_last_activation,
    read_graph,
    rename_value,
    set_ends,
)
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.inputs.images import LUMA_SHARES
from vitedge.runtime.machine import X86_WEIGHT_LIMIT
from vitedge.runtime.manifest import INPUT_NAME, NOVELTY_NAME, OUTPUT_NAME, content_key, file_sha256
from vitedge.support.messages import InputError, first_line

INTEGER_OPERATORS = "Quant", "QLinear", "Integer", "Dequant"


@dataclass
class ForeignModel:
    """It has a `fixed_batch` if it takes only one image at a time."""

    graph: onnx.ModelProto
    card: Card
    fixed_batch: bool
    knows_its_size = True

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.dims) for tensor in self.graph.graph.initializer)

    @property
    def precision(self) -> str:
        graph = self.graph.graph
        if any(node.op_type == "MatMulNBits" for node in graph.node):
            return "int4"
        if any(word in node.op_type for node in graph.node for word in INTEGER_OPERATORS):
            return "int8"
        has_halves = any(tensor.data_type == TensorProto.FLOAT16 for tensor in graph.initializer)
        return "fp16" if has_halves else "fp32"

    @property
    def has_full_range(self) -> bool:
        """Its weights can overflow on x86 without VNNI. Those of a depthwise convolution cannot."""
        signed = (x for x in self.graph.graph.initializer if x.data_type == TensorProto.INT8)
        summed = (x for x in signed if len(x.dims) == 2 or (len(x.dims) > 2 and x.dims[1] > 1))
        codes = map(numpy_helper.to_array, summed)
        return any(np.abs(each, dtype=np.int16).max(initial=0) > X86_WEIGHT_LIMIT for each in codes)

    def identity(self) -> str:
        return content_key(self.card.model_dump())


def load_foreign(
    path: Path, size: tuple[int, int] | None = None, usual_size: tuple[int, int] | None = None
) -> ForeignModel:
    """`usual_size` serves only if the file takes any size."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check its path.")
    try:
        model = read_graph(path, with_large_weights=True)
    except Exception as error:  # protobuf's errors and ONNX's share no base class
        raise InputError(
            f"{path} cannot be read as ONNX ({first_line(error)}). Export it again."
        ) from error
    graph = model.graph
    model.ir_version = max(model.ir_version, 4)  # before that, each weight had to be an input
    batch, size = _take_our_pixels(graph, size, usual_size, path)
    _drop_novelty(graph)
    activation, is_map = _give_logits(graph, path)
    set_ends(graph, size, [None] * (3 if is_map else 1), batch)
    try:
        [outputs] = CpuSession(model.SerializeToString())(np.zeros((1, 3, *size), np.float32))
    except Exception as error:  # ONNX Runtime's share none either
        raise InputError(
            f"ONNX Runtime cannot run {path} on one image of {size[0]} x {size[1]} px "
            f"({first_line(error)}). Export it again, with standard operators."
        ) from error
    shape = _with_classes_first(graph, outputs.shape, size) if is_map else outputs.shape
    set_ends(graph, size, shape, batch)
    source = Source(name=str(path), sha256=content_key(file_sha256(path), outputs.tolist()))
    card = new_card(shape[0], None, usual_preprocessing(size), source)
    card.framing_is_assumed = True
    (as_segmenter if is_map else read_activation)(card, activation)
    return ForeignModel(model, card, batch == 1)


def _take_our_pixels(
    graph: onnx.GraphProto,
    size: tuple[int, int] | None,
    usual_size: tuple[int, int] | None,
    path: Path,
) -> tuple[int | str, tuple[int, int]]:
    """Float32 RGB with the channels first. Give the batch size and the image size."""
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [each for each in graph.input if each.name not in stored]
    kind = inputs[0].type.tensor_type if len(inputs) == 1 else None
    if (
        not kind
        or len(kind.shape.dim) != 4
        or kind.elem_type not in (TensorProto.FLOAT, TensorProto.FLOAT16)
    ):
        raise InputError(
            f"{path} does not take just one batch of images in floating point. Export it so."
        )
    batch, *sides = (max(each.dim_value, 0) for each in kind.shape.dim)
    is_last = sides[2] in (1, 3) and sides[0] not in (1, 3)
    channels, height, width = (sides[2], *sides[:2]) if is_last else sides
    if batch > 1 or channels not in (0, 1, 3):
        raise InputError(
            f"{path} takes {batch or 'any number of'} images of {channels} channels. Export it for "
            "one image, or any number, in RGB or grey."
        )
    if not (size := size or ((height, width) if height and width else usual_size)):
        raise InputError(f"{path} takes images of any size. Say which with --size.")
    if (height or size[0], width or size[1]) != size:
        raise InputError(f"{path} takes only {height} x {width} px. Drop --size.")
    own = _free_prefix(graph)
    steps: list[tuple[str, list[str], dict[str, Any]]] = []
    if channels == 1:
        luma = np.array(LUMA_SHARES, np.float32).reshape(1, 3, 1, 1)
        graph.initializer.append(numpy_helper.from_array(luma, f"{own}luma"))
        steps.append(("Conv", [f"{own}luma"], {}))
    steps += [("Transpose", [], {"perm": [0, 2, 3, 1]})] * is_last
    steps += [("Cast", [], {"to": kind.elem_type})] * (kind.elem_type != TensorProto.FLOAT)
    names = [INPUT_NAME, *(f"{own}{operator}" for operator, *_ in steps)]
    rename_value(graph, inputs[0].name, names[-1])
    for at, (operator, more, settings) in enumerate(steps):
        graph.node.insert(
            at, helper.make_node(operator, [names[at], *more], [names[at + 1]], **settings)
        )
    return batch or "batch", size


def _drop_novelty(graph: onnx.GraphProto) -> None:
    """The file may be a bundle's. Its test for unknown images would clash with a new one."""
    if [output.name for output in graph.output[1:]] == [NOVELTY_NAME]:
        for parts in (graph.node, graph.initializer):
            while parts and parts[-1].name.startswith(f"{NOVELTY_NAME}/"):
                del parts[-1]


def _give_logits(graph: onnx.GraphProto, path: Path) -> tuple[str | None, bool]:
    """Of its outputs, the first with a row for each image, or else with a map.

    Say what activation that had, and whether it is a map.
    """
    floats = TensorProto.FLOAT, TensorProto.FLOAT16
    kinds = ((output, output.type.tensor_type) for output in graph.output)
    real = [(output, kind.shape.dim) for output, kind in kinds if kind.elem_type in floats]
    rows = [x for x, sides in real if sum(side.dim_value != 1 for side in sides[1:]) <= 1]
    maps = [output for output, sides in real if len(sides) == 4]
    if (chosen := next(iter(rows + maps), None)) is None:
        raise InputError(
            f"{path} gives no logits, and no embedding, for an image. vitedge does not support "
            "detection, and a segmenter must end before its argmax."
        )
    graph.output[0].CopyFrom(chosen)
    activation, own = drop_last_activation(graph), _free_prefix(graph)
    rename_value(graph, OUTPUT_NAME, f"{own}{OUTPUT_NAME}")
    flat = f"{own}rows"
    graph.node.append(
        helper.make_node("Flatten" if rows else "Identity", [graph.output[0].name], [flat])
    )
    graph.node.append(helper.make_node("Cast", [flat], [OUTPUT_NAME], to=TensorProto.FLOAT))
    del graph.value_info[:]
    return activation, not rows


def _with_classes_first(
    graph: onnx.GraphProto, shape: tuple[int, ...], size: tuple[int, int]
) -> tuple[int, ...]:
    """Give the map's new shape. A lone logit becomes two, whose softmax is its sigmoid."""

    def misfit(rows: int, columns: int) -> float:
        return abs(math.log(rows * size[1] / (columns * size[0])))

    if misfit(*shape[:2]) < misfit(*shape[1:]):
        append_node(graph, f"{_free_prefix(graph)}map", "Transpose", perm=[0, 3, 1, 2])
        shape = shape[2], *shape[:2]
    if shape[0] == 1:
        halves = np.array([-0.5, 0.5], np.float32).reshape(2, 1, 1)
        append_node(graph, f"{_free_prefix(graph)}map", "Mul", halves)
    return max(shape[0], 2), *shape[1:]


def _free_prefix(graph: onnx.GraphProto) -> str:
    """For the names of new values. The file may be one that vitedge has added to before."""
    return f"vitedge/{len(graph.node)}/"
