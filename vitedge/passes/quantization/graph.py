"""Quantizing a traced network, by writing Q/DQ pairs into its ONNX graph.

On a CPU a CNN is fast only if its feature maps stay integers from one convolution to the next, so
they are rounded throughout. TensorRT works that out from the layers' inputs alone.

Squeeze-and-excite branches are tiny and delicate, and stay in float. In a graph with LayerNorm
only the matrix products are quantized, which spares the residual stream.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from vitedge.models.model import Model
from vitedge.models.onnx_cleanup import with_needed_nodes, with_outputs
from vitedge.models.wrapped import Wrapped
from vitedge.passes.base import Context
from vitedge.passes.quantization.graph_layer import GraphLayer, Grid
from vitedge.passes.quantization.quantizer import Quantizer, SeeTensor
from vitedge.quant.scheme import SMALLEST_SCALE, Scheme
from vitedge.runtime.backends.onnxruntime_backend import open_session, session_options
from vitedge.runtime.manifest import INPUT_NAME
from vitedge.support.progress import log

CLAMPS = ("Relu", "Clip")
# Operators with integer kernels that follow a feature map along.
MAP_OPERATORS = ("Add", "Mul", "Sigmoid", "MaxPool", "Concat")
# Below these inputs the activation is (all but) zero, so the range need not reach further.
FLAT_BELOW = {"HardSwish": -3.0, "Sigmoid": -10.0}


class GraphQuantizer(Quantizer):
    """Each rounded tensor goes by its name in the graph."""

    sampled_above = 50_000
    layers: dict[str, GraphLayer]

    def __init__(self, model: Model, network: Wrapped, context: Context, scheme: Scheme) -> None:
        super().__init__(model, context, scheme)
        self._network, self._onnx = network, network.float_graph()
        graph = self._onnx.graph
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._consumers = defaultdict[str, list[onnx.NodeProto]](list)
        for node in graph.node:
            if node.op_type == "Identity" and node.input[0] in self._constants:
                self._constants[node.output[0]] = self._constants[node.input[0]]
            for name in node.input:
                self._consumers[name].append(node)
        self._grids: dict[str, Grid] = {}
        self._nodes: list[onnx.NodeProto] = []

    def round_weights(self) -> None:
        nodes, maps = self._choose(in_float=())
        self.tensors = dict.fromkeys([*maps, *(node.input[0] for node in nodes)])
        self.layers, unmatched = {}, self._network.weight_layers()
        for node in nodes:
            output = self._after_clamp(node)
            layer = GraphLayer(node, self._constants, self._scheme, self._grids, output)
            self.layers[layer.match(unmatched)] = layer
        self.modules = {name: each.module for name, each in self.layers.items() if each.module}
        if unknown := len(self.layers) - len(self.modules):
            log.warning("%d layers have no module of their own, so cannot stay in float.", unknown)

    def install(self, float_layers: list[str]) -> None:
        layers = {each.node.output[0]: each for each in self.layers.values()}
        in_float = {self.layers[name].node.output[0] for name in self.layers.keys() & float_layers}
        _, maps = self._choose(in_float)
        rounded: dict[str, str] = {}
        for node in self._onnx.graph.node:
            output = node.output[0]
            is_quantized = output in layers and output not in in_float
            if node.op_type == "MaxPool" and output in maps and node.input[0] in maps:
                self._grids[output] = self._grids[node.input[0]]
            if is_quantized:
                self._write_weights(layers[output])
            for place, name in enumerate(node.input):
                if name in maps or (is_quantized and place == 0):
                    rounded[name] = rounded.get(name) or self._round(name)
                    node.input[place] = rounded[name]
            if output in in_float and not self._scheme.symmetric:
                # ONNX Runtime would quantize a layer that it found between two Q/DQ pairs.
                node.input[0] = self._add_node("Sum", [node.input[0]], f"{output}.in_float")
            self._nodes.append(node)
        graph = with_needed_nodes(self._onnx, self._nodes)
        self._network.set_quantized(graph.SerializeToString(), self._scheme)

    def _choose(self, in_float: Collection[str]) -> tuple[list[onnx.NodeProto], list[str]]:
        """The layers to quantize, and the feature maps to round."""
        nodes = self._onnx.graph.node
        is_cnn = all(node.op_type != "LayerNormalization" for node in nodes)
        layers: list[onnx.NodeProto] = []
        maps: list[str] = []
        pooled: set[str] = set()
        for node in nodes:
            inputs = [name for name in node.input if name and name not in self._constants]
            if node.op_type in ("GlobalAveragePool", "ReduceMean") or (
                inputs and inputs[0] in pooled and (node.op_type != "Mul" or pooled >= set(inputs))
            ):
                pooled.update(node.output)
            has_weights = len(node.input) > 1 and node.input[1] in self._constants
            has_weights = has_weights and node.output[0] not in in_float
            if node.op_type in ("Gemm", "MatMul") and has_weights:
                layers.append(node)
            elif not is_cnn or node.output[0] in pooled:
                continue
            elif node.op_type == "Conv" and has_weights:
                layers.append(node)
                maps.append(node.input[0])
                maps += [] if self._scheme.symmetric else [self._after_clamp(node)]
            elif self._scheme.symmetric:
                continue
            elif node.op_type in MAP_OPERATORS and set(node.input) <= set(maps):
                maps.append(self._after_clamp(node))
        return layers, list(dict.fromkeys(maps))

    def _after_clamp(self, node: onnx.NodeProto) -> str:
        """Rounding after a ReLU lets the engine fold the ReLU into the range."""
        consumers = self._consumers[node.output[0]]
        is_clamped = len(consumers) == 1 and consumers[0].op_type in CLAMPS
        return str((consumers[0] if is_clamped else node).output[0])

    def _observe(self, description: str, images: range, see: SeeTensor) -> None:
        names = [name for name in self.tensors if name != INPUT_NAME]
        session = open_session(with_outputs(self._onnx, names), session_options(None))
        for pixels in self._batches(description, images, 1):
            found = session.run(names, {INPUT_NAME: pixels.numpy()})
            tensors = dict(zip(names, map(torch.from_numpy, found), strict=True))
            for name in self.tensors:
                see(name, tensors.get(name, pixels))

    def _before_rounding(self, name: str, values: Tensor) -> Tensor:
        floors = [FLAT_BELOW.get(node.op_type) for node in self._consumers[name]]
        floor = min(filter(None, floors), default=None)
        return values if floor is None else values.clamp(min=floor)

    def _set_range(self, name: str, low_and_high: Tensor) -> None:
        self._grids[name] = self._scheme.activation_grid(*low_and_high)

    def _input_means(self) -> dict[str, Sequence[Tensor]]:
        nodes = {name: each.node for name, each in self.layers.items() if each.bias is not None}
        if lacking := len(self.layers) - len(nodes):
            log.info("%d of the %d layers have no bias to correct.", lacking, len(self.layers))

        def rows_of(_: str, values: Tensor) -> Tensor:
            """One for each image is enough, as only the means are used."""
            return values.flatten(2).mean(2) if values.ndim > 2 else values

        statistics = self._channel_statistics("Correcting biases", rows_of)
        return {name: [statistics[node.input[0]].mean] for name, node in nodes.items()}

    def _write_weights(self, layer: GraphLayer) -> None:
        node, name, scale = layer.node, layer.node.output[0], layer.weight_scale()
        if layer.bias is not None:
            bias, input_scale = layer.bias + layer.bias_shift, self._grids[node.input[0]][0]
            node.input[2] = self._bias(f"{name}.bias", bias, scale * input_scale)
        codes = self._scheme.weight_codes(layer.weight, scale).to(torch.int8)
        codes, axis = (codes, 0) if layer.outputs_first else (codes.T, 1)
        node.input[1] = self._dequantized(f"{name}.weight", codes, scale, axis)

    def _bias(self, name: str, bias: Tensor, scale: Tensor) -> str:
        if self._scheme.symmetric:
            return self._constant(name, bias)
        scale = scale.clamp(min=SMALLEST_SCALE**2)
        codes = (bias / scale).round().clamp(-(2**30) * 1.5, 2**30 * 1.5).int()
        return self._dequantized(name, codes, scale, axis=0)

    def _round(self, name: str) -> str:
        scale, zero_point = self._grids[name]
        zero = zero_point.to(getattr(torch, self._scheme.activations))
        grid = [self._constant(f"{name}.scale", scale), self._constant(f"{name}.zero_point", zero)]
        codes = self._add_node("QuantizeLinear", [name, *grid], f"{name}.codes")
        return self._add_node("DequantizeLinear", [codes, *grid], f"{name}.rounded")

    def _dequantized(self, name: str, codes: Tensor, scale: Tensor, axis: int) -> str:
        inputs = [
            self._constant(f"{name}.codes", codes),
            self._constant(f"{name}.scale", scale),
            self._constant(f"{name}.zero_point", torch.zeros(len(scale), dtype=codes.dtype)),
        ]
        return self._add_node("DequantizeLinear", inputs, name, axis=axis)

    def _add_node(self, kind: str, inputs: list[str], output: str, axis: int | None = None) -> str:
        self._nodes.append(helper.make_node(kind, inputs, [output], output, axis=axis))
        return output

    def _constant(self, name: str, values: Tensor) -> str:
        self._onnx.graph.initializer.append(numpy_helper.from_array(values.numpy(), name))
        return name
