"""A user's module as its ONNX graph, which can be stored and loaded without their code."""

from typing import Any

import onnx
from onnx import helper
from torch import Tensor, nn

from vitedge.models.graphs.files import RESHAPES, append_node, set_ends, with_needed_nodes
from vitedge.models.graphs.traced import TracedGraph, named_layers
from vitedge.models.network import linear_from
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME


class GraphModule(nn.Module):
    """`body` gives what the `head` reads. Its layers' weights are parameters, and so train."""

    def __init__(self, body: bytes, head: nn.Module) -> None:
        super().__init__()
        self.body, self._graph = body, TracedGraph.of(onnx.load_from_string(body))
        self._places = list(named_layers(self._graph, {}).values())
        self.layers = nn.ModuleList(_holder(each.weight, each.bias) for each in self._places)
        self.head, self.opaque = head, self._graph.opaque

    def features(self, pixels: Tensor) -> Tensor:
        """A vector, or a map with its channels last."""
        return self._graph(pixels, constants=self._weights())

    def forward(self, pixels: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.features(pixels))
        return outputs.movedim(3, 1) if outputs.ndim == 4 else outputs

    def as_onnx(self, size: tuple[int, int], *shape: int) -> onnx.ModelProto:
        """With its weights as they now are. It gives that `shape` for images of `size`."""
        graph, constants = self._graph, {name: x.detach() for name, x in self._weights().items()}
        model = TracedGraph(graph.nodes, graph.constants | constants, graph.ends).as_onnx()

        def append(operator: str, *operands: Tensor, **settings: Any) -> None:
            arrays = (each.detach().numpy() for each in operands)
            append_node(model.graph, f"head.{operator}", operator, *arrays, **settings)

        if isinstance(head := self.head, nn.Linear) and shape[1:]:
            append("MatMul", head.weight.T)
            append("Add", head.bias)
        elif isinstance(head, nn.Linear):
            append("Gemm", head.weight, head.bias, transB=1)
        if shape[1:]:
            append("Transpose", perm=[0, 3, 1, 2])
        set_ends(model.graph, size, shape)
        return model

    def _weights(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        layer: Any
        for place, layer in zip(self._places, self.layers, strict=True):
            found[place.weight_name] = place.as_stored(layer.weight)
            found |= {place.bias_name: layer.bias} if place.bias_name else {}
        return found


def split_head(model: onnx.ModelProto) -> tuple[bytes, nn.Module]:
    """The graph without a last linear layer, and that layer."""
    graph = TracedGraph.of(model)
    name = OUTPUT_NAME
    while (node := graph.producers.get(name)) and node.op_type in RESHAPES:
        name = node.input[0]
    last = named_layers(graph, {}).get(name)
    if not last or last.node.op_type == "Conv" or last.input == INPUT_NAME:
        return model.SerializeToString(), nn.Identity()
    nodes = [node for node in model.graph.node if OUTPUT_NAME not in node.output]
    body = with_needed_nodes(
        model, [*nodes, helper.make_node("Flatten", [last.input], [OUTPUT_NAME])]
    )
    return body.SerializeToString(), linear_from(last.weight, last.bias)


def _holder(weight: Tensor, bias: Tensor) -> nn.Module:
    """It never runs, but gives the layer a name and parameters."""
    weight, bias = weight.clone(), bias.clone()  # the tracer stores equal tensors only once
    layer = linear_from(weight.flatten(1), bias)
    if weight.ndim == 2:
        return layer
    convolution = nn.Conv2d(1, 1, 1, device="meta")
    convolution.weight, convolution.bias = nn.Parameter(weight, False), layer.bias
    return convolution
