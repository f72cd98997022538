"""The layers that integers would not speed up, as read off each engine's profile."""

from collections.abc import Mapping, Sequence

from torch import Size

from vitedge.models.graphs.cleanup import attributes
from vitedge.models.graphs.layers import GraphLayer
from vitedge.models.graphs.traced import TracedGraph
from vitedge.runtime.manifest import INPUT_NAME

POOL = "GlobalAveragePool"
# What ONNX Runtime's integer kernels cost, against what they save on one multiply-accumulate: for
# each value that enters integers, each that passes a swish, and each tap of a kernel's window.
CONVERSION_COST, SWISH_COST, WINDOW_COST = 50, 30, 60
# Past this stride the maps are small, and the layers do much for each value.
MAX_FLOAT_STRIDE = 8
# A layer on pooled features spends its time on loading weights. From this many, a CPU gains.
MANY_WEIGHTS = 50_000


def excitation_values(graph: TracedGraph) -> set[str]:
    """Those of squeeze-and-excite branches: pooled over a map, and then used on a map again."""
    pooled: set[str] = set()
    for node in graph.nodes:
        inputs = graph.from_pixels.intersection(node.input)
        is_mean = node.op_type == "ReduceMean" and attributes(node).get("axes") == [2, 3]
        if node.op_type == POOL or is_mean or (inputs and inputs <= pooled):
            pooled.update(graph.from_pixels.intersection(node.output))
    found: set[str] = set()
    for node in reversed(graph.nodes):
        output = node.output[0]
        if output in found or (output in graph.from_pixels and output not in pooled):
            found |= pooled.intersection(node.input)
    return found


def float_start(
    graph: TracedGraph, layers: Sequence[GraphLayer], shapes: Mapping[str, Size]
) -> list[GraphLayer]:
    """The first layers of a mobile CNN move much and compute little, and are faster in float.

    Integers start where that costs least, at a layer that all of the data passes through.
    """
    by_node = {layer.node.output[0]: layer for layer in layers}
    live, forgone, costs = {INPUT_NAME}, 0, {0: CONVERSION_COST * shapes[INPUT_NAME].numel()}
    for node in graph.nodes:
        if (output := node.output[0]) not in graph.from_pixels:
            continue
        if layer := by_node.get(output):
            side = shapes[layer.input][-1]
            if not layer.is_conv or side * MAX_FLOAT_STRIDE < shapes[INPUT_NAME][-1]:
                break
            if live == {layer.input}:
                costs[layers.index(layer)] = forgone + CONVERSION_COST * shapes[layer.input].numel()
            forgone += _saving(layer, shapes[output])
        elif node.op_type in ("HardSwish", "Sigmoid"):
            forgone -= SWISH_COST * shapes[output].numel()
        live -= {name for name in node.input if graph.readers[name][-1] is node}
        live.update(node.output)
    return list(layers[: min(costs, key=costs.__getitem__)])


def _saving(layer: GraphLayer, output: Size) -> int:
    taps = layer.weight.shape[2:].numel()
    by_position = 0 if layer.is_depthwise else layer.weight.numel()
    return output[2:].numel() * (by_position - WINDOW_COST * taps * (taps > 1))
