"""An ONNX graph that runs in PyTorch, so that its values and its layers can be seen and changed.

Each of the `OPERATORS` takes its node's inputs in order, with None for one that is left out, and
then its attributes.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, Self

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor, nn
from torch.nn import functional

from vitedge.models.graphs.files import OPSET, attributes, with_needed_nodes
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME

Operator = Callable[..., Tensor | Sequence[Tensor]]
PAIR, NO_PADS = (1, 1), (0, 0, 0, 0)
# Given a value's name and the value. What it returns, if anything, takes the value's place.
OnValue = Callable[[str, Tensor], Tensor | None]
CLAMPS = ("Relu", "Clip")


def padded(
    values: Tensor, pads: Sequence[int], filling: float = 0
) -> tuple[Tensor, tuple[int, ...]]:
    """The values and the even padding that is left to add. ONNX lists all beginnings first."""
    before, after = tuple(pads[: len(pads) // 2]), tuple(pads[len(pads) // 2 :])
    if before == after:
        return values, before
    return _pad(values, torch.tensor(pads), torch.tensor(filling)), (0,) * len(before)


def conv_pads(kernel: Sequence[int], given: dict[str, Any]) -> list[int]:
    """The tracer writes `auto_pad` for PyTorch's padding "same", which has a stride of 1."""
    if given.get("auto_pad") != b"SAME_UPPER":
        return list(given.get("pads", [0] * 2 * len(kernel)))
    totals = [(side - 1) * gap for side, gap in zip(kernel, given["dilations"], strict=True)]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _conv(values: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    ones = [1] * (weight.ndim - 2)
    values, padding = padded(values, conv_pads(weight.shape[2:], given))
    strides, dilations = given.get("strides", ones), given.get("dilations", ones)
    convolve: Callable[..., Tensor] = getattr(functional, f"conv{len(ones)}d")
    return convolve(values, weight, bias, strides, padding, dilations, given.get("group", 1))


def _conv_transpose(
    values: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any
) -> Tensor:
    """The tracer writes only even padding here."""
    padding = given.get("pads", NO_PADS)[:2], given.get("output_padding", NO_PADS[:2])
    settings = given.get("strides", PAIR), *padding, given.get("group", 1)
    return torch.conv_transpose2d(values, weight, bias, *settings, given.get("dilations", PAIR))


def _gemm(left: Tensor, right: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    product = (left.T if given.get("transA") else left) @ (
        right.T if given.get("transB") else right
    )
    product = product * float(given.get("alpha", 1))
    return product if bias is None else product + bias * float(given.get("beta", 1))


def _max_pool(values: Tensor, kernel_shape: list[int], **given: Any) -> Tensor:
    values, padding = padded(values, given.get("pads", NO_PADS), -math.inf)
    settings = given.get("strides", PAIR), padding, given.get("dilations", PAIR)
    return torch.max_pool2d(values, kernel_shape, *settings, bool(given.get("ceil_mode")))


def _average_pool(values: Tensor, kernel_shape: list[int], **given: Any) -> Tensor:
    """The tracer writes only even padding here."""
    sides = len(kernel_shape)
    pool: Callable[..., Tensor] = getattr(functional, f"avg_pool{sides}d")
    settings = given.get("strides", PAIR[:sides]), given.get("pads", NO_PADS)[:sides]
    flags = bool(given.get("ceil_mode")), bool(given.get("count_include_pad"))
    return pool(values, kernel_shape, *settings, *flags)


def _layer_norm(values: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    shape = values.shape[given.get("axis", -1) :]
    return functional.layer_norm(values, shape, weight, bias, given.get("epsilon", 1e-5))


def _batch_norm(values: Tensor, *parts: Tensor, epsilon: float = 1e-5, **_: Any) -> Tensor:
    weight, bias, mean, variance = parts
    return functional.batch_norm(values, mean, variance, weight, bias, eps=epsilon)


def _reduction(
    method: Callable[..., Tensor], values: Tensor, along: Tensor | None = None, **given: Any
) -> Tensor:
    axes = given.get("axes", list(range(values.ndim))) if along is None else along.tolist()
    return method(values, dim=axes, keepdim=bool(given.get("keepdims", 1)))


def _clip(values: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    limits = (None if limit is None else float(limit) for limit in (low, high))
    return values.clamp(*limits)


def _pad(
    values: Tensor, pads: Tensor, filling: Tensor | None = None, mode: bytes = b"constant"
) -> Tensor:
    amounts = pads.view(2, -1).T.flip(0).flatten().tolist()
    if mode == b"constant":
        return functional.pad(values, amounts, value=0 if filling is None else float(filling))
    return functional.pad(values, amounts[:-4], "reflect" if mode == b"reflect" else "replicate")


def _reshape(values: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sizes = enumerate(shape.tolist())
    return values.reshape([size if size or allowzero else values.shape[at] for at, size in sizes])


def _slice(values: Tensor, starts: Tensor, ends: Tensor, *others: Tensor | None) -> Tensor:
    axes, steps = (None if each is None else each.tolist() for each in (*others, None, None)[:2])
    for at, axis in enumerate(axes or range(len(starts))):
        kept = range(values.shape[axis])[
            int(starts[at]) : int(ends[at]) : steps[at] if steps else 1
        ]
        if kept.step == 1:
            values = values.narrow(axis, kept.start, len(kept))
        else:
            values = values.index_select(axis, torch.tensor(kept, device=values.device))
    return values


def _gather(values: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    index: list[slice | Tensor] = [slice(None)] * (axis % values.ndim)
    return values[*index, indices]


def _unsqueeze(values: Tensor, axes: Tensor) -> Tensor:
    rank = values.ndim + len(axes)
    return reduce(torch.unsqueeze, sorted(axis % rank for axis in axes.tolist()), values)


def _squeeze(values: Tensor, axes: Tensor | None = None) -> Tensor:
    return values.squeeze() if axes is None else values.squeeze(axes.tolist())


def _resize(values: Tensor, _: Any, scales: Any, sizes: Tensor | None = None, **given: Any) -> Any:
    mode = {b"nearest": "nearest", b"linear": "bilinear", b"cubic": "bicubic"}[given["mode"]]
    aligned = given.get("coordinate_transformation_mode") == b"align_corners"
    size, factor = (None, scales[2:].tolist()) if sizes is None else (sizes[2:].tolist(), None)
    return functional.interpolate(values, size, factor, mode, aligned or None)


def _depth_to_space(values: Tensor, blocksize: int, **_: Any) -> Tensor:
    """The tracer writes it only for a pixel shuffle."""
    return functional.pixel_shuffle(values, blocksize)


def _cast(values: Tensor, to: int, **_: Any) -> Tensor:
    return values.to(getattr(torch, helper.tensor_dtype_to_np_dtype(to).name))


OPERATORS: dict[str, Operator] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": _depth_to_space,
    "Div": torch.div,
    "Einsum": lambda *parts, equation: torch.einsum(equation.decode(), *parts),
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, weight, bias, epsilon=1e-5: functional.instance_norm(
        x, weight=weight, bias=bias, eps=epsilon
    ),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Log": torch.log,
    "MatMul": torch.matmul,
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "MaxPool": _max_pool,
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Pad": _pad,
    "Pow": torch.pow,
    "Reciprocal": torch.reciprocal,
    "ReduceL2": partial(_reduction, torch.linalg.vector_norm),
    "ReduceMax": partial(_reduction, torch.amax),
    "ReduceMean": partial(_reduction, torch.mean),
    "ReduceSum": partial(_reduction, torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": _resize,
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": lambda x, sizes, axis=0: x.split(sizes.tolist(), axis),
    "Sqrt": torch.sqrt,
    "Squeeze": _squeeze,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}


class TracedGraph:
    """Nodes that only work with shapes and constants are left to ONNX's reference evaluator.

    So is any operator that `OPERATORS` lacks. No gradient passes those, and `opaque` names them.
    """

    def __init__(
        self, nodes: Iterable[onnx.NodeProto], constants: dict[str, Tensor], ends: onnx.ModelProto
    ) -> None:
        """`ends` is a model with this graph's input and output."""
        self.nodes, self.constants, self.ends = list(nodes), constants, ends
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.readers = defaultdict[str, list[onnx.NodeProto]](list)
        # The values that change with the image, and not only with the batch size.
        self.from_pixels = {INPUT_NAME}
        for node in self.nodes:
            for name in dict.fromkeys(node.input):
                self.readers[name].append(node)
            if node.op_type != "Shape" and self.from_pixels.intersection(node.input):
                self.from_pixels.update(node.output)
        kinds = {node.op_type for node in self.nodes if node.output[0] in self.from_pixels}
        self.opaque = sorted(kinds - OPERATORS.keys())
        self._from_shapes: dict[tuple[torch.Size, torch.device], dict[str, Tensor]] = {}

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Self:
        graph, nodes = model.graph, []
        constants = {tensor.name: _as_tensor(tensor) for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant":
                constants[node.output[0]] = _as_tensor(attributes(node)["value"])
            elif node.op_type == "Identity" and node.input[0] in constants:
                constants[node.output[0]] = constants[node.input[0]]
            else:
                nodes.append(copy.deepcopy(node))
        ends = helper.make_graph([], graph.name, graph.input, graph.output)
        return cls(nodes, constants, helper.make_model(ends, opset_imports=model.opset_import))

    def as_onnx(self) -> onnx.ModelProto:
        model = copy.deepcopy(self.ends)
        model.graph.initializer.extend(
            numpy_helper.from_array(values.detach().numpy(), name)
            for name, values in self.constants.items()
            if name in self.readers
        )
        return with_needed_nodes(model, self.nodes)

    def own_constant(self, node: onnx.NodeProto, place: int) -> str:
        """Give one of a node's constants a name that no other node reads, so that it can change."""
        shared, name = node.input[place], f"{node.output[0]}.{place}"
        self.readers[shared] = [each for each in self.readers[shared] if each is not node]
        self.constants[name], self.readers[name] = self.constants[shared], [node]
        node.input[place] = name
        return name

    def sole_reader(self, name: str) -> onnx.NodeProto | None:
        return self.readers[name][0] if len(self.readers[name]) == 1 else None

    def after_clamp(self, node: onnx.NodeProto) -> str:
        """Its output, or that of a ReLU that follows, which engines fold into a range."""
        reader = self.sole_reader(node.output[0])
        return str((reader if reader and reader.op_type in CLAMPS else node).output[0])

    def __call__(
        self,
        pixels: Tensor,
        on_value: OnValue = lambda *_: None,
        constants: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """The logits. `constants` take the place of the graph's own."""
        from_shapes = self._from_shapes.setdefault((pixels.shape, pixels.device), {})
        values = {name: each.to(pixels.device) for name, each in self.constants.items()}
        values |= {**from_shapes, **(constants or {})}

        def put(name: str, value: Tensor) -> None:
            changed = on_value(name, value)
            values[name] = value if changed is None else changed

        # Convolutions are far faster with the channels last.
        put(INPUT_NAME, pixels.contiguous(memory_format=torch.channels_last))
        for node in self.nodes:
            inputs = [values[name] if name else None for name in node.input]
            if node.output[0] in self.from_pixels:
                for name, value in zip(node.output, run_node(node, inputs), strict=True):
                    put(name, value)
            elif node.output[0] not in values:
                found = dict(zip(node.output, _by_reference(node, inputs), strict=True))
                from_shapes |= {name: each.to(pixels.device) for name, each in found.items()}
                values |= {name: from_shapes[name] for name in found}
            for name in node.input:
                if self.readers[name][-1] is node:
                    values.pop(name, None)
        return values[OUTPUT_NAME]


def run_node(node: onnx.NodeProto, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
    if node.op_type not in OPERATORS:
        device = next(each.device for each in inputs if each is not None)
        return [each.to(device) for each in _by_reference(node, inputs)]
    found = OPERATORS[node.op_type](*inputs, **attributes(node))
    return [found] if isinstance(found, Tensor) else found


def _by_reference(node: onnx.NodeProto, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    named = zip(node.input, inputs, strict=True)
    given = {name: each.detach().cpu() for name, each in named if each is not None}
    # NumPy has no bfloat16, and the graph itself is in float32.
    arrays = {
        name: (x.float() if x.is_floating_point() else x).numpy() for name, x in given.items()
    }
    outputs = ReferenceEvaluator(node, opsets={"": OPSET}).run(None, arrays)
    return [torch.from_numpy(np.array(output)) for output in outputs]


def _as_tensor(tensor: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(np.array(numpy_helper.to_array(tensor)))


class GraphLayer:
    """A view of the graph's own constants. `weight` has its output channels first.

    `output` has the bias in it: a MatMul's is added by the next node, if it has one at all.
    """

    def __init__(self, graph: TracedGraph, node: onnx.NodeProto) -> None:
        self.node, self._constants = node, graph.constants
        self.input, self.output = str(node.input[0]), str(node.output[0])
        self.is_conv = node.op_type == "Conv"
        self.outputs_first = self.is_conv or bool(attributes(node).get("transB"))
        self.weight_name = graph.own_constant(node, 1)
        self.bias_name: str | None = None
        if node.op_type != "MatMul":
            if len(node.input) == 2:
                node.input.append(f"{self.output}.bias")
                self._constants[node.input[2]] = torch.zeros(len(self.weight))
            self.bias_name = graph.own_constant(node, 2)
        elif (reader := graph.sole_reader(self.output)) and reader.op_type == "Add":
            place = 1 - list(reader.input).index(self.output)
            bias = self._constants.get(reader.input[place])
            if bias is not None and bias.shape == (len(self.weight),):
                self.bias_name, self.output = graph.own_constant(reader, place), reader.output[0]

    @property
    def weight(self) -> Tensor:
        return self.as_stored(self._constants[self.weight_name])

    @weight.setter
    def weight(self, weight: Tensor) -> None:
        self._constants[self.weight_name] = self.as_stored(weight)

    @property
    def bias(self) -> Tensor:
        return self._constants[self.bias_name] if self.bias_name else torch.zeros(len(self.weight))

    @bias.setter
    def bias(self, bias: Tensor) -> None:
        if self.bias_name:
            self._constants[self.bias_name] = bias

    @property
    def groups(self) -> int:
        return int(attributes(self.node).get("group", 1))

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    def as_stored(self, weight: Tensor) -> Tensor:
        """From our order of axes to the node's, or back."""
        return weight if self.outputs_first else weight.T

    def along_channels(self, values: Tensor) -> Tensor:
        """One value for each channel, shaped to multiply its input or its output."""
        return values.view(-1, *[1] * (self.weight.ndim - 2))

    def along_inputs(self, values: Tensor) -> Tensor:
        """One value for each input channel, shaped to multiply its weight."""
        by_output = values.view(self.groups, -1).repeat_interleave(
            len(self.weight) // self.groups, 0
        )
        return by_output.view(*by_output.shape, *[1] * (self.weight.ndim - 2))

    def as_rows(self, values: Tensor) -> Tensor:
        """Its input or its output, as rows of channels."""
        return (values.movedim(1, -1) if self.is_conv else values).flatten(0, -2)

    def windows(self, values: Tensor) -> Tensor:
        """The rows that the flattened weight of a layer with one group multiplies."""
        if self.weight.shape[2:].numel() == 1:
            return self.as_rows(values)
        settings = attributes(self.node)
        values, padding = padded(values, conv_pads(self.weight.shape[2:], settings))
        spacing = settings["dilations"], padding, settings["strides"]
        return functional.unfold(values, self.weight.shape[2:], *spacing).mT.flatten(0, 1)

    def run(self, values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if self.node.op_type == "MatMul":
            return functional.linear(values, weight, bias)
        return run_node(self.node, [values, self.as_stored(weight), bias])[0]


def named_layers(
    graph: TracedGraph, modules: Mapping[str, nn.Linear | nn.Conv2d]
) -> dict[str, GraphLayer]:
    """In order, by the names of the `modules` that they come from, or else by their outputs'."""
    layers, unmatched = {}, dict(modules)
    for node in filter(partial(_is_layer, graph), graph.nodes):
        layer = GraphLayer(graph, node)
        matches = (name for name, x in unmatched.items() if _is_folded(layer.weight, x.weight))
        layers[name := next(matches, layer.output)] = layer
        unmatched.pop(name, None)
    return layers


def _is_folded(ours: Tensor, theirs: Tensor) -> bool:
    """The tracer keeps no names, but folding a batch norm only multiplies each row by a gain."""
    if ours.shape != theirs.shape:
        return False
    ours, theirs = ours.flatten(1), theirs.flatten(1)
    gain = ((ours * theirs).sum(1) / theirs.square().sum(1)).nan_to_num(0, 0, 0)
    return bool((gain[:, None] * theirs - ours).norm() <= 1e-4 * ours.norm())


def _is_layer(graph: TracedGraph, node: onnx.NodeProto) -> bool:
    rank = {"Conv": 4, "Gemm": 2, "MatMul": 2}.get(node.op_type)
    if not rank or node.input[0] not in graph.from_pixels:
        return False
    is_constant = all(name in graph.constants for name in node.input[1:])
    return is_constant and graph.constants[node.input[1]].ndim == rank
