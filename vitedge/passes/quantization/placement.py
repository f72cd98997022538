"""Which tensors of a traced graph each engine rounds, and which layers it is faster without."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

import onnx
from torch import Size

from vitedge.models.graphs.files import attributes
from vitedge.models.graphs.traced import GraphLayer, TracedGraph
from vitedge.passes.quantization.rounding import flat_below
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME

POOL = "GlobalAveragePool"
# What ONNX Runtime's integer kernels cost, against what they save on one multiply-accumulate: for
# each value that enters integers, each that passes a swish, and each tap of a kernel's window.
CONVERSION_COST, SWISH_COST, WINDOW_COST = 50, 30, 60
# Past this stride the maps are small, and the layers do much for each value.
MAX_FLOAT_STRIDE = 8
# A layer on pooled features spends its time on loading weights. From this many, a CPU gains.
MANY_WEIGHTS = 50_000
# ONNX Runtime runs these on integers, and a HardSwish as `models/graphs/quantized.py` writes it.
MAP_OPERATORS = ("Add", "Concat", "HardSwish", "MaxPool", "Mul", "Sigmoid", POOL)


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


class Placement:
    """TensorRT's: from the layers' inputs alone, it works out which maps can stay in integers.

    Nodes go by their first outputs. `stored` has the maps that every reader gets rounded, each
    with the layer that it comes from. `integer_nodes` run on such maps, between the layers.
    """

    least_excitation_weights: ClassVar[float] = math.inf
    pads_channels: ClassVar[bool] = False

    def __init__(
        self, graph: TracedGraph, layers: Sequence[GraphLayer], gained: Collection[str] = ()
    ) -> None:
        """A tensor that is `gained` before it is rounded is of use only to layers."""
        self._graph, self._gained = graph, gained
        self._layers = {layer.node.output[0]: layer for layer in layers}
        self._shared = {layer.input for layer in layers}.difference(gained)
        self.stored: dict[str, GraphLayer] = {}
        self.integer_nodes: dict[str, onnx.NodeProto] = {}
        self.rounded_inputs = defaultdict[str, set[str]](set)
        for name, layer in self._layers.items():
            self.rounded_inputs[name].add(layer.input)
        self._place()
        for name in self.stored:
            for reader in graph.readers[name]:
                self.rounded_inputs[reader.output[0]].add(name)

    @classmethod
    def faster_layers(
        cls, graph: TracedGraph, layers: Sequence[GraphLayer], shapes: Mapping[str, Size]
    ) -> list[GraphLayer]:
        """Those that are faster in integers. A head for a few classes takes no time either way."""
        excitation, least = excitation_values(graph), cls.least_excitation_weights
        faster = [x for x in layers if x.input not in excitation or x.weight.numel() >= least]
        return [x for x in faster if x.output != OUTPUT_NAME or x.weight.numel() >= MANY_WEIGHTS]

    @property
    def tensors(self) -> list[str]:
        """Those that are rounded."""
        return sorted(set().union(*self.rounded_inputs.values()))

    def can_gain(self, name: str) -> bool:
        return name not in self.stored

    def gain_price(self, values: int) -> float:
        """The divergence that a gain on so many values must save, to be worth its time."""
        return 1e-4

    def saves_little(self, layer: GraphLayer) -> bool:
        """Whether converting to integers and back takes most of the time that the layer saves."""
        return False

    def _place(self) -> None:
        """A skip connection in integers lets the addition be fused into the convolution."""
        convolved = {name for name, layer in self._layers.items() if layer.is_conv}
        for node in self._graph.nodes:
            if node.op_type == "Add" and convolved.intersection(node.input):
                self.rounded_inputs[node.output[0]] = self._shared.intersection(node.input)


class OpenVinoPlacement(Placement):
    """It fuses an activation, a gain and the rounding into the convolution before them."""

    least_excitation_weights = MANY_WEIGHTS

    def gain_price(self, values: int) -> float:
        return 3e-5

    def _place(self) -> None:
        """It fuses an addition only if the convolution's own result is rounded too."""
        super()._place()
        for name, layer in self._layers.items():
            reader = self._graph.sole_reader(name)
            is_added = layer.is_conv and reader and reader.op_type == "Add"
            if is_added and reader and self.rounded_inputs[reader.output[0]]:
                self.stored[name] = layer


class OnnxRuntimePlacement(Placement):
    """Its integer convolutions give integers, so maps are rounded from each one to the next."""

    least_excitation_weights = MANY_WEIGHTS
    pads_channels = True

    @classmethod
    def faster_layers(
        cls, graph: TracedGraph, layers: Sequence[GraphLayer], shapes: Mapping[str, Size]
    ) -> list[GraphLayer]:
        faster = super().faster_layers(graph, layers, shapes)
        return faster[len(float_start(graph, faster, shapes)) :]

    def can_gain(self, name: str) -> bool:
        """The node that makes it then runs in float, which a convolution cannot."""
        return name not in self.stored or name != self._graph.after_clamp(self.stored[name].node)

    def gain_price(self, values: int) -> float:
        """Each takes further passes over the map."""
        return 5e-4 * max(1, values / 1e5)

    def saves_little(self, layer: GraphLayer) -> bool:
        """As for a convolution between two LayerNorms."""
        is_alone = layer.input not in self.stored and not self._feeds_integers(layer.node)
        return layer.is_conv and is_alone

    def _place(self) -> None:
        graph, stored = self._graph, self.stored
        excitation = excitation_values(graph)
        for node in graph.nodes:
            layer, output = self._layers.get(node.output[0]), graph.after_clamp(node)
            origin = next((stored[name] for name in node.input if name in stored), None)
            if layer and layer.is_conv:
                stored[output] = layer
            elif origin and output not in self._gained and self._has_kernel(node, excitation):
                stored[output], self.integer_nodes[node.output[0]] = origin, node
        self._drop_needless_roundings()
        for name, node in self.integer_nodes.items():
            self.rounded_inputs[name].update(node.input)

    def _has_kernel(self, node: onnx.NodeProto, excitation: set[str]) -> bool:
        """And inputs that are rounded anyway, or that are a gate and so cheap to round."""
        if node.op_type == "HardSwish":
            return flat_below(self._graph, node.input[0]) is not None
        rounded = (
            self.stored.keys() | self._shared | (excitation if node.op_type == "Mul" else set())
        )
        return node.op_type in MAP_OPERATORS and rounded.difference(self._gained).issuperset(
            node.input
        )

    def _drop_needless_roundings(self) -> None:
        """Rounding a result that only float nodes read would lose accuracy for nothing."""
        for name, node in reversed(list(self.integer_nodes.items())):
            if not self._feeds_integers(node) and node.op_type != POOL:
                del self.integer_nodes[name], self.stored[self._graph.after_clamp(node)]

    def _feeds_integers(self, node: onnx.NodeProto) -> bool:
        readers = (each.output[0] for each in self._graph.readers[self._graph.after_clamp(node)])
        return any(each in self._layers or each in self.integer_nodes for each in readers)


# By the names that engines give.
PLACEMENTS: dict[str, type[Placement]] = {
    "layer inputs": Placement,
    "fused additions": OpenVinoPlacement,
    "whole maps": OnnxRuntimePlacement,
}
