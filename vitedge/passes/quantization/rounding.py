"""A traced graph's rounding: each tensor's grids, fitting channels to them, and making up for it.

A tensor's channels are evened out, so that one range suits them all. Ahead of a depthwise
convolution this costs the weights nothing, and so amounts to a range for each channel. Elsewhere it
is SmoothQuant. Where only a ReLU lies between two layers, the factors are folded into both, which
is cross-layer equalisation (Nagel et al., 2019) by measured ranges.

Weights are rounded so that their errors cancel in the layer's outputs. This is GPTQ (Frantar et
al., 2023), which minimises what AdaRound (Nagel et al., 2020) learns to.

Each layer's outputs then get the means and the spreads that they had in float. The means are
iterative bias correction (Finkelstein et al., 2019). Alone, that shrinks the signal a little in
every layer, as the noise that an activation rectifies is taken out of the next bias.
"""

import math
from collections.abc import Iterable, Sequence

import onnx
import torch
from torch import Tensor
from torch.nn import functional

from vitedge.models.graphs.quantized import LayerWeights, QuantizedGraph, Rounding
from vitedge.models.graphs.traced import CLAMPS, GraphLayer, TracedGraph
from vitedge.models.quantization import ACTIVATION_LEVELS, Scheme, per_channel
from vitedge.passes.calibration import Calibration, ChannelStatistics, RangeObserver

HARD_SWISH_FLOOR = -3.0
# Below this a sigmoid rounds to 0 in 8 bits.
SIGMOID_FLOOR = -6.5
# A late layer's rare, large values decide the answer, which least squared error cannot know.
WIDENINGS = (1.0, 1.4, 2.0, 3.0)
# A larger tensor's histogram counts only every 11th value. That divides no usual width.
SAMPLED_ABOVE, STRIDE = 50_000, 11
STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
# A channel that calibration saw nearly silent reaches much further on other images. None is
# therefore taken to reach less than this share of the median channel.
LEAST_REACH = 0.5
# A positive factor on their input is the same factor on their output.
HOMOGENEOUS = ("Relu", "MaxPool")
MULTIPLE = 16
# Each output channel of these depends on the same channel of their inputs alone.
BY_CHANNEL = {"Add", "Clip", "GlobalAveragePool", "HardSigmoid", "HardSwish", "MaxPool", "Mul"}
BY_CHANNEL |= {"Relu", "Sigmoid"}
COLUMNS_AT_ONCE = 64
MAX_FACTOR = 1.25
# A channel with less than this share of its layer's mean variance is hardly rescaled.
QUIET_SHARE = 0.01
# A spread from few rows, as a head or a small map has, is mostly noise.
HALF_TRUSTED_ROWS = 500


def flat_below(graph: TracedGraph, name: str) -> float | None:
    """The value under which all that reads the tensor gives zero, so no range need go lower."""
    readers, producer = graph.readers[name], graph.producers.get(name)
    if producer and producer.op_type in CLAMPS:  # an engine folds it only into a range of its own
        return None
    if all(node.op_type == "HardSwish" for node in readers):
        return HARD_SWISH_FLOOR
    gates = {node.output[0] for node in readers if node.op_type == "Sigmoid"}
    is_gated = (node.op_type == "Mul" and gates.intersection(node.input) for node in readers)
    return SIGMOID_FLOOR if len(gates) + sum(map(bool, is_gated)) == len(readers) else None


class Candidates:
    """The grids for one tensor: plain, or after a `gain` for each channel, at several widths."""

    def __init__(
        self,
        graph: TracedGraph,
        name: str,
        gain: Tensor | None,
        scheme: Scheme,
        calibration: Calibration,
    ) -> None:
        self._scheme = scheme
        self._floor = flat_below(graph, name)
        self._limits = _limits(graph, name)
        self._widenings = WIDENINGS if calibration.range == "mse" else WIDENINGS[:1]
        self._made: dict[Rounding, tuple[Tensor, RangeObserver]] = {}
        gains = [None] if gain is None else [None, gain]
        self._observers = [(each, calibration.observer(scheme)) for each in gains]

    def floored(self, values: Tensor) -> Tensor:
        return values if self._floor is None else values.clamp(min=self._floor)

    def update(self, values: Tensor) -> None:
        values, stride = self.floored(values), STRIDE if values.numel() > SAMPLED_ABOVE else 1
        for gain, observer in self._observers:
            gained = values if gain is None else values * gain
            # In the order that they lie in memory, which saves a copy.
            observer.update(gained.movedim(1, -1) if gained.ndim == 4 else gained, stride)

    def roundings(self) -> list[Rounding]:
        for gain, observer in self._observers:
            for ends in torch.tensor(self._widenings).outer(torch.tensor(observer.range())):
                self._made[self._rounding(gain, ends)] = ends, observer
        return list(self._made)

    def covering(self, chosen: Rounding) -> Rounding:
        """One of `roundings`, and no narrower than the values that have come since call for."""
        ends, observer = self._made[chosen]
        low, high = observer.range()
        return self._rounding(
            chosen.gain, torch.stack([ends[0].clamp(max=low), ends[1].clamp(min=high)])
        )

    def _rounding(self, gain: Tensor | None, ends: Tensor) -> Rounding:
        scheme = self._scheme
        if self._floor == HARD_SWISH_FLOOR and not scheme.symmetric:
            # The floor must be code 0 exactly, for the gate in `models/graphs/quantized.py`.
            steps = ACTIVATION_LEVELS / (1 + ends[1].clamp(min=3) / 3)
            zero_point = steps.floor().clamp(min=1)
            return Rounding(scheme, 3 / zero_point, zero_point, None, is_fixed=True)
        limits = self._limits if gain is None else None
        low, high = self.floored(ends.clamp(*limits) if limits else ends)
        return Rounding(scheme, *scheme.activation_grid(low, high), gain, is_fixed=bool(limits))


def _limits(graph: TracedGraph, name: str) -> tuple[float, float] | None:
    """What the tensor cannot pass. An engine folds a ReLU6 only into a range within its own."""
    node = graph.producers.get(name)
    if node and node.op_type in ("Sigmoid", "HardSigmoid"):
        return 0.0, 1.0
    if node and node.op_type == "Clip":
        low, high = (graph.constants.get(each) for each in [*node.input, "", ""][1:3])
        return -math.inf if low is None else float(low), math.inf if high is None else float(high)
    return None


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


def compensated(weight: Tensor, scale: Tensor, covariance: Tensor, scheme: Scheme) -> Tensor:
    """The weight, with each column moved to make up for the rounding of those before it.

    Rounding the result to the nearest step gives GPTQ's codes. Busy inputs go first.
    """
    order = covariance.diagonal().argsort(descending=True, stable=True)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance[order][:, order]))
    spread = torch.linalg.cholesky(inverse, upper=True)
    spread = (spread / spread.diagonal()[:, None]).float()
    steps = (weight.flatten(1) / scale[:, None]).T[order].contiguous()
    limit = scheme.weight_limit
    for start in range(0, len(steps), COLUMNS_AT_ONCE):
        end = min(start + COLUMNS_AT_ONCE, len(steps))
        errors = torch.empty_like(steps[start:end])
        for at in range(start, end):
            errors[at - start] = steps[at] - steps[at].round().clamp(-limit, limit)
            steps[at + 1 : end].addr_(spread[at, at + 1 : end], errors[at - start], alpha=-1)
        steps[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
    return (steps[order.argsort()].T * scale[:, None]).reshape(weight.shape)


class _Moments:
    """Of one layer's output channels, in float and quantized, summed over the images."""

    def __init__(self, weights: LayerWeights) -> None:
        self._weights, self._images, self._rows_per_image = weights, 0, 0
        self._sums = torch.zeros(5, len(weights.weight), dtype=torch.float64)

    def of_images(self, values: Tensor, images: int) -> tuple[Tensor, Tensor]:
        """Each image's means, and its means of squares."""
        rows = self._weights.layer.as_rows(values).reshape(images, -1, self._sums.shape[1])
        means, self._rows_per_image = rows.mean(1, keepdim=True), rows.shape[1]
        variances = (rows - means).square_().mean(1).double()
        return means[:, 0].double(), variances + means[:, 0].double().square()

    def add(self, exact: tuple[Tensor, Tensor], found: tuple[Tensor, Tensor]) -> None:
        self._sums += torch.stack([*exact, *found, (exact[0] - found[0]).square()]).sum(1)
        self._images += len(exact[0])

    def factor_and_shift(self) -> tuple[Tensor, Tensor]:
        mean, squares, found, found_squares, gap_squares = self._sums / self._images
        variance, found_variance = (squares - mean**2).relu(), (found_squares - found**2).relu()
        floor, rows = QUIET_SHARE * variance.mean() + 1e-12, self._images * self._rows_per_image
        ratio = ((variance + floor) / (found_variance + floor)).sqrt().float()
        factor = (ratio ** (rows / (rows + HALF_TRUSTED_ROWS))).clamp(1 / MAX_FACTOR, MAX_FACTOR)
        scale = self._weights.weight_scale
        factor = self._weights.scheme.usable(factor * scale) / scale
        # The James-Stein estimate: the part of the mean gap that chance would not explain.
        gap = mean - found
        chance = (gap_squares - gap**2).sum() / max(self._images - 1, 1)
        gap *= (1 - chance / (gap.square().sum() + 1e-30)).relu()
        return factor, (gap + (1 - factor) * found).float() * bool(self._weights.layer.bias_name)


def correct_outputs(
    exact: TracedGraph, quantized: QuantizedGraph, batches: Iterable[Tensor]
) -> None:
    """In one pass: each layer sees those before it corrected, by the images met so far."""
    layers = {each.layer.output: each for each in quantized.layers}
    moments = {name: _Moments(each) for name, each in layers.items()}
    wanted: dict[str, tuple[Tensor, Tensor]] = {}

    def note(name: str, values: Tensor) -> None:
        if name in moments:
            wanted[name] = moments[name].of_images(values, len(pixels))

    def corrected(name: str, values: Tensor) -> Tensor | None:
        if name not in moments:
            return None
        moments[name].add(wanted[name], moments[name].of_images(values, len(pixels)))
        factor, shift = map(layers[name].layer.along_channels, moments[name].factor_and_shift())
        return torch.addcmul(shift, values, factor)

    for pixels in batches:
        exact(pixels, note)
        quantized(pixels, corrected)
    for name, each in layers.items():
        factor, shift = moments[name].factor_and_shift()
        each.weight = each.weight * per_channel(factor, each.weight)
        each.weight_scale = each.scheme.usable(each.weight_scale * factor)
        each.bias = each.bias * factor + shift
