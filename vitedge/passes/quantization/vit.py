"""Quantizing our ViT, by swapping its linear layers.

Smoothing makes every channel just fit the images that it saw, so other images overshoot. It
therefore sees only the first half; ranges see three quarters; and the last quarter, new to both,
shows what each layer really loses.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitedge.calibrate.hooks import observe_inputs
from vitedge.models.model import Model
from vitedge.passes.base import Context
from vitedge.passes.quantization.quantizer import Quantizer, SeeTensor
from vitedge.passes.quantization.smoothquant import QuantizationPoint, quantization_points, smooth
from vitedge.quant.linear import ActivationMode, LayerQuantization, QuantLinear
from vitedge.quant.scheme import Scheme

SPARSE_HEADROOM = 1.5


class ViTQuantizer(Quantizer):
    """Each rounded tensor goes by the name of the first layer that reads it."""

    layers: dict[str, QuantLinear]
    tensors: dict[str, QuantizationPoint]

    def __init__(
        self, model: Model, context: Context, scheme: Scheme, mode: ActivationMode
    ) -> None:
        super().__init__(model, context, scheme)
        self.mode, self.layers, self.modules = mode, {}, dict(model.vit.linears())
        self.tensors = {point.consumers[0]: point for point in quantization_points(model.vit)}
        self._gains: dict[str, Tensor | None] = {}
        self._statistics_images = range(-(-self._count // 2))
        self._range_images = range(self._count - self._count // 4)

    def smooth(self) -> bool:
        if self._scheme.precision != "int8":
            return False
        statistics = self._channel_statistics("Smoothing")
        # Backwards, so that the value weights have their final rows before their columns change.
        for name, point in reversed(self.tensors.items()):
            if not point.sparse:
                self._gains[name] = smooth(self._model.vit, point, statistics[name], self._scheme)
        return True

    def round_weights(self) -> None:
        scheme = self._scheme
        for name, source in self._model.vit.linears():
            gain = self._gains.get(name)
            quantization = LayerQuantization(scheme=scheme, mode=self.mode, gain=gain is not None)
            layer = self.layers[name] = QuantLinear(source, quantization)
            if gain is not None:
                layer.input_gain = gain
            layer.weight_scale = scheme.weight_scale(layer.gained_weight())
        if scheme.weights != "int4":
            return
        for name, statistics in self._channel_statistics("Clipping weights").items():
            for layer in self._consumers(name):
                variance = layer.gained_input(statistics.variance.sqrt()).square()
                layer.weight_scale = scheme.clipped_weight_scale(layer.gained_weight(), variance)

    def install(self, float_layers: list[str]) -> None:
        for name, layer in self.layers.items():
            if name not in float_layers:
                self._model.vit.set_submodule(name, layer)

    def _observe(self, description: str, images: range, see: SeeTensor) -> None:
        layers = {name: self.modules[name] for name in self.tensors}
        observe_inputs(self._model.vit, layers, self._batches(description, images, 4), see)

    def _before_rounding(self, name: str, values: Tensor) -> Tensor:
        return self.layers[name].gained_input(values)

    def _set_range(self, name: str, low_and_high: Tensor) -> None:
        point = self.tensors[name]
        headroom = point.headroom if name in self._gains else 1
        if point.sparse or self._scheme.precision == "fp8":
            headroom = SPARSE_HEADROOM
        grid = self._scheme.activation_grid(*headroom * low_and_high)
        for layer in self._consumers(name):
            layer.input_scale, layer.input_zero_point = (part.clone() for part in grid)

    def _input_means(self) -> dict[str, Sequence[Tensor]]:
        sums: dict[str, Tensor] = {}
        counts = dict.fromkeys(self.tensors, 0)

        def see(name: str, rows: Tensor) -> None:
            both = torch.stack([rows.sum(0), self.layers[name].round_input(rows[None])[0].sum(0)])
            sums[name] = sums.get(name, 0) + both
            counts[name] += len(rows)

        self._observe("Correcting biases", self._statistics_images, see)
        means = {name: list(sums[name] / counts[name]) for name in sums}
        return {each: means[name] for name in means for each in self.tensors[name].consumers}

    def _consumers(self, name: str) -> list[QuantLinear]:
        return [self.layers[consumer] for consumer in self.tensors[name].consumers]
