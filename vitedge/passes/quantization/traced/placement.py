"""Which tensors of a traced graph are rounded, and for which readers. Each engine has its way."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

import onnx
from torch import Size

from vitedge.models.graphs.layers import GraphLayer
from vitedge.models.graphs.traced import TracedGraph
from vitedge.passes.quantization.traced.payoff import (
    MANY_WEIGHTS,
    POOL,
    excitation_values,
    float_start,
)
from vitedge.passes.quantization.traced.ranges import flat_below
from vitedge.runtime.manifest import OUTPUT_NAME

# ONNX Runtime runs these on integers, and a HardSwish as `models/graphs/qdq.py` writes it.
MAP_OPERATORS = ("Add", "Concat", "HardSwish", "MaxPool", "Mul", "Sigmoid", POOL)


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
