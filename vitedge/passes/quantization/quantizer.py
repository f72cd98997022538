"""The steps of post-training quantization, for any network. Each is one pass over images.

A subclass says which tensors are rounded, how to see them, and how to write the result.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from vitedge.calibrate.sensitivity import divergence_from, sensitivities
from vitedge.calibrate.statistics import ChannelStatistics
from vitedge.models.model import Model
from vitedge.passes.base import Context
from vitedge.quant.linear import ActivationMode
from vitedge.quant.scheme import Scheme

SeeTensor = Callable[[str, Tensor], object]


class SimulatedLayer(Protocol):
    """A quantized layer, computed in float."""

    bias_shift: Tensor

    @property
    def weight(self) -> Tensor: ...
    def rounded_weight(self) -> Tensor: ...
    def rounding_error(self, values: Tensor) -> Tensor:
        """What quantizing adds to the output of the network's own layer, for this input."""


class Quantizer(ABC):
    """The network stays in float until `install`.

    `tensors` names those that are rounded. `modules` has the network's own form of `layers`.
    """

    mode: ActivationMode = "static"
    # A larger tensor's histogram counts only every 11th value. That divides no usual width.
    sampled_above: ClassVar[float] = math.inf
    tensors: Collection[str]
    layers: Mapping[str, SimulatedLayer]
    modules: Mapping[str, nn.Module]

    def __init__(self, model: Model, context: Context, scheme: Scheme) -> None:
        self._model, self._context, self._scheme = model, context, scheme
        self._count = count = max(1, min(context.calibration.images, len(context.images)))
        self._range_images = self._statistics_images = range(count)

    def smooth(self) -> bool:
        """Apply SmoothQuant, and say whether that could be done."""
        return False

    @abstractmethod
    def round_weights(self) -> None: ...

    def set_ranges(self) -> None:
        calibration = self._context.calibration
        observers = {name: calibration.observer(self._scheme) for name in self.tensors}

        def see(name: str, values: Tensor) -> None:
            stride = 11 if values.numel() > self.sampled_above else 1
            observers[name].update(self._before_rounding(name, values), stride)

        self._observe("Finding ranges", self._range_images, see)
        for name, observer in observers.items():
            self._set_range(name, torch.tensor(observer.range()))

    def correct_biases(self) -> None:
        for name, means in self._input_means().items():
            layer = self.layers[name]
            layer.bias_shift = bias_shift(layer.weight, layer.rounded_weight(), *means)

    def sensitivities(self) -> dict[str, float]:
        """The divergence that quantizing each layer alone causes, on the last quarter of images."""

        def divergences(name: str, values: Tensor, gradient: Tensor, images: int) -> Tensor:
            return divergence_from(self.layers[name].rounding_error(values), gradient, images)

        part = range(self._count - max(1, self._count // 4), self._count)
        batches, seed = self._batches("Weighing layers", part, 2), self._context.calibration.seed
        found = sensitivities(self._model, self.modules, batches, divergences, seed)
        return {name: float(found[name]) for name in found}

    @abstractmethod
    def install(self, float_layers: list[str]) -> None: ...

    @abstractmethod
    def _observe(self, description: str, images: range, see: SeeTensor) -> None:
        """Run the float network, showing `see` each of `tensors`."""

    @abstractmethod
    def _before_rounding(self, name: str, values: Tensor) -> Tensor: ...

    @abstractmethod
    def _set_range(self, name: str, low_and_high: Tensor) -> None: ...

    @abstractmethod
    def _input_means(self) -> dict[str, Sequence[Tensor]]:
        """For each layer, the means that `bias_shift` takes."""

    def _batches(self, description: str, images: range, size: int) -> Iterator[Tensor]:
        pool, preprocessing = self._context.images, self._model.card.preprocessing
        return pool.batches(len(images), preprocessing, description, size, images.start)

    def _channel_statistics(
        self, description: str, rows_of: Callable[[str, Tensor], Tensor] = lambda _, rows: rows
    ) -> dict[str, ChannelStatistics]:
        statistics: dict[str, ChannelStatistics] = {}

        def see(name: str, values: Tensor) -> None:
            rows = rows_of(name, values)
            statistics.setdefault(name, ChannelStatistics(rows.shape[1])).update(rows)

        self._observe(description, self._statistics_images, see)
        return statistics


def bias_shift(
    weight: Tensor, rounded_weight: Tensor, mean: Tensor, rounded_mean: Tensor | None = None
) -> Tensor:
    """Bias correction (Nagel et al., 2019): what cancels the mean error in each output channel.

    Ours measures the mean input, and with `rounded_mean` also cancels the error of rounding that.
    """
    if rounded_mean is None:
        return _mean_output(weight - rounded_weight, mean)
    return _mean_output(weight, mean) - _mean_output(rounded_weight, rounded_mean)


def _mean_output(weight: Tensor, mean: Tensor) -> Tensor:
    if weight.ndim == 2:
        return weight @ mean
    by_group = mean.view(-1, weight.shape[1], 1)
    return (weight.flatten(2).sum(2).view(len(by_group), -1, weight.shape[1]) @ by_group).flatten()
