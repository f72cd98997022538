"""Evening out a tensor's channels, so that one range suits them all.

Ahead of a depthwise convolution this costs the weights nothing, and so amounts to a range for each
channel. Elsewhere it is SmoothQuant. Where only a ReLU lies between two layers, the factors are
folded into both, which is cross-layer equalisation (Nagel et al., 2019) by measured ranges.
"""

from collections.abc import Sequence

import onnx
from torch import Tensor

from vitedge.calibrate.statistics import ChannelStatistics
from vitedge.models.graphs.layers import GraphLayer
from vitedge.models.graphs.traced import TracedGraph
from vitedge.quant.scheme import Scheme, per_channel

STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
# A channel that calibration saw nearly silent reaches much further on other images. None is
# therefore taken to reach less than this share of the median channel.
LEAST_REACH = 0.5
# A positive factor on their input is the same factor on their output.
HOMOGENEOUS = ("Relu", "MaxPool")


def channel_factors(
    readers: Sequence[GraphLayer], statistics: ChannelStatistics, scheme: Scheme
) -> Tensor:
    """What to divide the channels by, for the least noise in the outputs of `readers`."""
    reach = statistics.high.maximum(-statistics.low)
    reach = reach.clamp(min=LEAST_REACH * float(reach[reach > 0].median().nan_to_num(1)))
    choices = [(reach / reach.median()) ** strength for strength in STRENGTHS]
    return min(
        choices, key=lambda each: sum(_noise(layer, statistics, each, scheme) for layer in readers)
    )


def _noise(
    layer: GraphLayer, statistics: ChannelStatistics, factors: Tensor, scheme: Scheme
) -> float:
    """As a share of each output's variance, on average. Rounding to a step adds step^2 / 12."""
    step = scheme.activation_step(
        (statistics.low / factors).min(), (statistics.high / factors).max()
    )
    variance = layer.along_inputs(statistics.variance / factors**2)
    weight = layer.weight * layer.along_inputs(factors)
    weight_noise = per_channel(scheme.weight_scale(weight), weight).square() / 12
    squares = weight.square()
    noise = squares * variance.clamp(max=float(step) ** 2 / 12) + weight_noise * variance
    signal = (squares * variance).flatten(1).sum(1)
    return float((noise.flatten(1).sum(1) / (signal + 1e-3 * signal.mean() + 1e-20)).mean())


def fold_factors(
    graph: TracedGraph, layers: Sequence[GraphLayer], name: str, factors: Tensor
) -> bool:
    """Divide the tensor's channels by `factors` where they are made, if that can be done."""
    readers = [layer for layer in layers if layer.input == name]
    if len(readers) < len(graph.readers[name]):
        return False
    source = graph.producers.get(name)
    while source and source.op_type in HOMOGENEOUS and graph.sole_reader(source.input[0]):
        source = graph.producers.get(source.input[0])
    maker = next((each for each in layers if source and each.output == source.output[0]), None)
    if maker and all(layer.is_conv == maker.is_conv for layer in readers):
        maker.weight = maker.weight / per_channel(factors, maker.weight)
        maker.bias = maker.bias / factors
    elif source and _is_layer_norm(source, graph, name) and not any(x.is_conv for x in readers):
        for place in range(1, len(source.input)):
            own = graph.own_constant(source, place)
            graph.constants[own] = graph.constants[own] / factors
    else:
        return False
    for layer in readers:
        layer.weight = layer.weight * layer.along_inputs(factors)
    return True


def _is_layer_norm(node: onnx.NodeProto, graph: TracedGraph, output: str) -> bool:
    """One that gives `output`, with a constant gain and shift for each channel."""
    parts = (graph.constants.get(name) for name in node.input[1:])
    is_by_channel = all(part is not None and part.ndim == 1 for part in parts)
    return node.op_type == "LayerNormalization" and node.output[0] == output and is_by_channel
