"""Quantizing our ViT, by swapping its linear layers.

Smoothing makes every channel just fit the images that it saw, so other images overshoot. It
therefore sees only the first half; ranges see three quarters; and the last quarter, new to both,
shows what each layer really loses.
"""

from functools import cached_property

import torch
from torch import Tensor

from vitedge.calibrate.hooks import observe_inputs
from vitedge.calibrate.sensitivity import divergence_from, sensitivities
from vitedge.models.model import Model
from vitedge.passes.base import Context
from vitedge.passes.quantization.bias_correction import bias_shift
from vitedge.passes.quantization.quantizer import Quantizer, SeeTensor
from vitedge.passes.quantization.smoothquant import QuantizationPoint, quantization_points, smooth
from vitedge.quant.linear import ActivationMode, LayerQuantization, QuantLinear
from vitedge.quant.scheme import Scheme

SPARSE_HEADROOM = 1.5


class ViTQuantizer(Quantizer):
    """Each rounded tensor goes by the name of the first layer that reads it."""

    tensors: dict[str, QuantizationPoint]

    def __init__(
        self, model: Model, context: Context, scheme: Scheme, mode: ActivationMode
    ) -> None:
        super().__init__(model, context, scheme)
        self.mode, self._modules = mode, dict(model.vit.linears())
        self.tensors = {point.consumers[0]: point for point in quantization_points(model.vit)}
        self._gains: dict[str, Tensor | None] = {}

    def smooth(self) -> bool:
        if self._scheme.precision != "int8":
            return False
        statistics = self._channel_statistics("Smoothing")
        # Backwards, so that the value weights have their final rows before their columns change.
        for name, point in reversed(self.tensors.items()):
            if not point.sparse:
                self._gains[name] = smooth(self._model.vit, point, statistics[name], self._scheme)
        return True

    @cached_property
    def _layers(self) -> dict[str, QuantLinear]:
        """Made once smoothing has chosen the gains."""
        layers = {}
        for name, source in self._modules.items():
            gain = self._gains.get(name)
            settings = LayerQuantization(scheme=self._scheme, mode=self.mode, gain=gain is not None)
            layers[name] = QuantLinear(source, settings)
            if gain is not None:
                layers[name].input_gain = gain
        return layers

    def set_ranges(self) -> None:
        scheme, calibration = self._scheme, self._context.calibration
        observers = {name: calibration.observer(scheme) for name in self.tensors}

        def see(name: str, values: Tensor) -> None:
            observers[name].update(self._layers[name].gained_input(values))

        self._observe("Finding ranges", range(self._count - self._count // 4), see)
        for name, point in self.tensors.items():
            headroom = point.headroom if name in self._gains else 1
            if point.sparse or scheme.precision == "fp8":
                headroom = SPARSE_HEADROOM
            grid = scheme.activation_grid(*headroom * torch.tensor(observers[name].range()))
            for layer in self._consumers(name):
                layer.input_scale, layer.input_zero_point = (part.clone() for part in grid)

    def round_weights(self) -> None:
        scheme = self._scheme
        for layer in self._layers.values():
            layer.weight_scale = scheme.weight_scale(layer.gained_weight())
        if scheme.weights != "int4":
            return
        for name, statistics in self._channel_statistics("Clipping weights").items():
            for layer in self._consumers(name):
                variance = layer.gained_input(statistics.variance.sqrt()).square()
                layer.weight_scale = scheme.clipped_weight_scale(layer.gained_weight(), variance)

    def correct_biases(self) -> None:
        sums: dict[str, Tensor] = {}
        counts = dict.fromkeys(self.tensors, 0)

        def see(name: str, rows: Tensor) -> None:
            both = torch.stack([rows.sum(0), self._layers[name].round_input(rows[None])[0].sum(0)])
            sums[name] = sums.get(name, 0) + both
            counts[name] += len(rows)

        self._observe("Correcting biases", self._first_half, see)
        for name in sums:
            means = sums[name] / counts[name]
            for layer in self._consumers(name):
                layer.bias_shift = bias_shift(layer.weight, layer.rounded_weight(), *means)

    def sensitivities(self) -> dict[str, float]:
        def divergences(name: str, values: Tensor, gradient: Tensor, images: int) -> Tensor:
            return divergence_from(self._layers[name].rounding_error(values), gradient, images)

        batches = self._batches("Weighing layers", self._last_quarter, 2)
        seed = self._context.calibration.seed
        found = sensitivities(self._model, self._modules, batches, divergences, seed)
        return {name: float(found[name]) for name in found}

    def slower_in_integers(self) -> list[str]:
        """On a GPU, those that see one row for each image, and so cannot use its Tensor Cores."""
        structure = self._model.vit.structure
        last = f"layers.{len(structure.blocks) - 1}"
        after_keys = ("query", "proj", "fc1_basis", "fc1", "fc2", "fc2_basis")
        one_row = {"head", *(f"{last}.{name}" for name in after_keys if structure.last_tokens)}
        return [name for name in self._layers if self._scheme.symmetric and name in one_row]

    def install(self, float_layers: list[str]) -> None:
        for name, layer in self._layers.items():
            if name not in float_layers:
                self._model.vit.set_submodule(name, layer)

    def _observe(self, description: str, images: range, see: SeeTensor) -> None:
        layers = {name: self._modules[name] for name in self.tensors}
        observe_inputs(self._model.vit, layers, self._batches(description, images, 4), see)

    def _consumers(self, name: str) -> list[QuantLinear]:
        return [self._layers[consumer] for consumer in self.tensors[name].consumers]
