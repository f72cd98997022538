"""INT8 for architectures that keep their own modules, made on their ONNX graph.

On a CPU a CNN is fast only if its feature maps stay integers from one convolution to the next, so
they are rounded throughout. TensorRT works that out from the layers' inputs alone.

Squeeze-and-excite branches are tiny and delicate, and stay in float. In a graph with LayerNorm
only the matrix products are quantized, which spares the residual stream.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from vitedge.calibrate.statistics import ChannelStatistics
from vitedge.models.onnx_cleanup import attributes, with_needed_nodes, with_outputs
from vitedge.models.wrapped import Wrapped
from vitedge.passes.base import Context
from vitedge.quant.scheme import SMALLEST_SCALE, Scheme
from vitedge.runtime.engine import open_session, session_options
from vitedge.runtime.manifest import INPUT_NAME
from vitedge.runtime.preprocessing import Preprocessing

CLAMPS = ("Relu", "Clip")
# Operators with integer kernels that follow a feature map along.
MAP_OPERATORS = ("Add", "Mul", "Sigmoid", "MaxPool", "Concat")
# Below these inputs the activation is (all but) zero, so the range need not reach further.
FLAT_BELOW = {"HardSwish": -3.0, "Sigmoid": -10.0}
# A large map's histogram needs only a sample. The stride divides no usual width.
SAMPLED_ABOVE, SAMPLING_STRIDE = 50_000, 11


def quantize_graph(
    network: Wrapped,
    preprocessing: Preprocessing,
    context: Context,
    scheme: Scheme,
    correct_bias: bool,
) -> None:
    quantizer = _GraphQuantizer(network.float_graph(), context, scheme)
    count = context.calibration.images
    quantizer.calibrate(context.images.batches(count, preprocessing, "Finding ranges", size=1))
    network.quantized_graph = quantizer.rewrite(correct_bias).SerializeToString()
    network.note(scheme=scheme)


class _GraphQuantizer:
    def __init__(self, model: onnx.ModelProto, context: Context, scheme: Scheme) -> None:
        self._model, self._scheme = model, scheme
        graph = model.graph
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._readers = defaultdict[str, list[onnx.NodeProto]](list)
        for node in graph.node:
            if node.op_type == "Identity" and node.input[0] in self._constants:
                self._constants[node.output[0]] = self._constants[node.input[0]]
            for name in node.input:
                self._readers[name].append(node)
        self._layers, self._maps = self._choose()
        watched = dict.fromkeys([*self._maps, *(layer.input[0] for layer in self._layers.values())])
        self._observers = {name: context.calibration.observer(scheme) for name in watched}
        self._channels: dict[str, ChannelStatistics] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._grids: dict[str, tuple[Tensor, Tensor]] = {}

    def _choose(self) -> tuple[dict[str, onnx.NodeProto], list[str]]:
        """The layers to quantize, by their output's name, and the feature maps to round."""
        nodes = self._model.graph.node
        is_cnn = all(node.op_type != "LayerNormalization" for node in nodes)
        layers: dict[str, onnx.NodeProto] = {}
        maps: list[str] = []
        pooled: set[str] = set()
        for node in nodes:
            inputs = [name for name in node.input if name and name not in self._constants]
            if node.op_type in ("GlobalAveragePool", "ReduceMean") or (
                inputs and inputs[0] in pooled and (node.op_type != "Mul" or pooled >= set(inputs))
            ):
                pooled.update(node.output)
            has_weights = len(node.input) > 1 and node.input[1] in self._constants
            if node.op_type in ("Gemm", "MatMul") and has_weights:
                layers[node.output[0]] = node
            elif not is_cnn or node.output[0] in pooled:
                continue
            elif node.op_type == "Conv" and has_weights:
                layers[node.output[0]] = node
                maps.append(node.input[0])
                maps += [] if self._scheme.symmetric else [self._after_clamp(node)]
            elif self._scheme.symmetric:
                continue
            elif node.op_type in MAP_OPERATORS and set(node.input) <= set(maps):
                maps.append(self._after_clamp(node))
        return layers, list(dict.fromkeys(maps))

    def _after_clamp(self, node: onnx.NodeProto) -> str:
        """Rounding after a ReLU lets the engine fold the ReLU into the range."""
        readers = self._readers[node.output[0]]
        is_clamped = len(readers) == 1 and readers[0].op_type in CLAMPS
        return str((readers[0] if is_clamped else node).output[0])

    def calibrate(self, batches: Iterable[Tensor]) -> None:
        names = [name for name in self._observers if name != INPUT_NAME]
        session = open_session(with_outputs(self._model, names), session_options(None))
        conv_inputs = {node.input[0] for node in self._layers.values() if node.op_type == "Conv"}
        layer_inputs = {node.input[0] for node in self._layers.values()}
        for pixels in batches:
            found = session.run(names, {INPUT_NAME: pixels.numpy()})
            tensors = dict(zip(names, map(torch.from_numpy, found), strict=True))
            for name, observer in self._observers.items():
                values = tensors.get(name, pixels)
                floors = [FLAT_BELOW.get(reader.op_type) for reader in self._readers[name]]
                floor = min(filter(None, floors), default=None)
                stride = SAMPLING_STRIDE if values.numel() > SAMPLED_ABOVE else 1
                observer.update(values if floor is None else values.clamp(min=floor), stride)
                if name not in layer_inputs:
                    continue
                # One row for each image is enough: only the means are used.
                means = values.flatten(2).mean(2) if name in conv_inputs else values.flatten(0, -2)
                self._channels.setdefault(name, ChannelStatistics(means.shape[1])).update(means)

    def rewrite(self, correct_bias: bool) -> onnx.ModelProto:
        graph = self._model.graph
        self._grids = {name: observer.grid() for name, observer in self._observers.items()}
        rounded: dict[str, str] = {}
        for node in graph.node:
            is_layer = node.output[0] in self._layers
            if (
                node.op_type == "MaxPool"
                and node.output[0] in self._maps
                and node.input[0] in self._maps
            ):
                self._grids[node.output[0]] = self._grids[node.input[0]]
            if is_layer:
                self._quantize_layer(node, correct_bias)
            for place, name in enumerate(node.input):
                if name in self._maps or (is_layer and place == 0):
                    rounded[name] = rounded.get(name) or self._round(name)
                    node.input[place] = rounded[name]
            self._nodes.append(node)
        return with_needed_nodes(self._model, self._nodes)

    def _quantize_layer(self, node: onnx.NodeProto, correct_bias: bool) -> None:
        weight = self._tensor(node.input[1])
        settings = attributes(node)
        outputs_first = node.op_type == "Conv" or bool(settings.get("transB"))
        weight = weight if outputs_first else weight.T
        scale = self._scheme.weight_scale(weight)
        name = node.output[0]
        if len(node.input) > 2:
            bias = self._tensor(node.input[2])
            input_scale = self._grids[node.input[0]][0]
            if not self._scheme.symmetric:
                # A nearly dead channel's scale is so small that its bias would overflow 32 bits.
                scale = torch.maximum(scale, bias.abs() / input_scale / 2**30)
            if correct_bias:
                lost = weight - self._scheme.round_weight(weight, scale)
                means = self._channels[node.input[0]].mean.view(settings.get("group", 1), -1, 1)
                by_group = lost.reshape(len(means), -1, lost.shape[1], lost[0, 0].numel()).sum(3)
                bias = bias + (by_group @ means).flatten()
            node.input[2] = self._bias(f"{name}.bias", bias, scale * input_scale)
        codes = self._scheme.weight_codes(weight, scale).to(torch.int8)
        node.input[1] = self._dequantized(
            f"{name}.weight", codes if outputs_first else codes.T, scale, 0 if outputs_first else 1
        )

    def _bias(self, name: str, bias: Tensor, scale: Tensor) -> str:
        if self._scheme.symmetric:
            return self._constant(name, bias)
        scale = scale.clamp(min=SMALLEST_SCALE**2)
        codes = (bias / scale).round().clamp(-(2**30) * 1.5, 2**30 * 1.5).int()
        return self._dequantized(name, codes, scale, axis=0)

    def _round(self, name: str) -> str:
        scale, zero_point = self._grids[name]
        grid = [
            self._constant(f"{name}.scale", scale),
            self._constant(
                f"{name}.zero_point", zero_point.to(getattr(torch, self._scheme.activations))
            ),
        ]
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
        self._model.graph.initializer.append(numpy_helper.from_array(values.numpy(), name))
        return name

    def _tensor(self, name: str) -> Tensor:
        return torch.from_numpy(np.array(numpy_helper.to_array(self._constants[name])))
