"""Padding channels with zeros, as ONNX Runtime's fast depthwise kernel takes only sixteens."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from vitedge.models.graphs.layers import GraphLayer
from vitedge.models.graphs.traced import TracedGraph

MULTIPLE = 16
# Each output channel of these depends on the same channel of their inputs alone.
BY_CHANNEL = {"Add", "Clip", "GlobalAveragePool", "HardSigmoid", "HardSwish", "MaxPool", "Mul"}
BY_CHANNEL |= {"Relu", "Sigmoid"}


def pad_channels(graph: TracedGraph, layers: Sequence[GraphLayer]) -> None:
    """The function stays the same, as the layers that read the new channels weigh them by 0."""
    convolutions = {layer.output: layer for layer in layers if layer.is_conv}
    for depthwise in convolutions.values():
        if not depthwise.is_depthwise or not (extra := -depthwise.groups % MULTIPLE):
            continue
        maps = _maps_with_the_same_channels(depthwise, graph, convolutions)
        for layer in convolutions.values():
            if layer.input in maps and not layer.is_depthwise:
                layer.weight = _padded(layer.weight, 1, extra)
            if layer.output in maps:
                if layer.is_depthwise:
                    next(item for item in layer.node.attribute if item.name == "group").i += extra
                layer.weight = _padded(layer.weight, 0, extra)
                layer.bias = _padded(layer.bias, 0, extra)


def _maps_with_the_same_channels(
    depthwise: GraphLayer, graph: TracedGraph, convolutions: dict[str, GraphLayer]
) -> set[str]:
    """None, if any of them meets a node that could not take more channels."""
    maps, waiting = set[str](), [depthwise.output]
    while waiting:
        maps.add(name := waiting.pop())
        if name not in graph.producers or not graph.readers[name]:
            return set()
        for node in (graph.producers[name], *graph.readers[name]):
            layer = convolutions.get(node.output[0])
            if layer and layer.groups == 1:
                if layer.output == name and len(layer.weight) != depthwise.groups:
                    return set()  # it is broadcast
                continue
            others = [graph.constants.get(each) for each in set(node.input) - graph.from_pixels]
            is_plain = all(each is not None and each.numel() == 1 for each in others)
            if not (layer.is_depthwise if layer else node.op_type in BY_CHANNEL and is_plain):
                return set()
            waiting += graph.from_pixels.intersection([*node.input, *node.output]) - maps
    return maps


def _padded(values: Tensor, axis: int, extra: int) -> Tensor:
    return functional.pad(values, (0, 0) * (values.ndim - 1 - axis) + (0, extra))
