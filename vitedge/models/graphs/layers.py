"""The convolutions and matrix products of a traced graph."""

from collections.abc import Mapping
from functools import partial

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.models.graphs.cleanup import attributes
from vitedge.models.graphs.operators import conv_pads, padded
from vitedge.models.graphs.traced import TracedGraph, run_node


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
