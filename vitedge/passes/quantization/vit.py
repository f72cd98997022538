"""Quantizing our ViT, by swapping its linear layers.

SmoothQuant (Xiao et al., 2023) evens out a layer's input channels, so that one range suits all.
Each is divided by a factor that the layer's weights take on. Where a LayerNorm or a linear layer
makes the input, that is folded into it. Ours also centres each channel, and chooses the strength
for each layer by its predicted error.

Smoothing makes every channel just fit the images that it saw, so other images overshoot. It
therefore sees only the first half; ranges see three quarters; and the last quarter, new to both,
shows what each layer really loses.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from vitedge.models.model import Model
from vitedge.models.quantization import ActivationMode, LayerQuantization, QuantLinear, Scheme
from vitedge.models.vit import Block, ViT
from vitedge.passes.base import Context
from vitedge.passes.calibration import ChannelStatistics
from vitedge.passes.quantization import Quantizer, SeeTensor, bias_shift
from vitedge.passes.sensitivity import effect_of, layer_outputs, observe_inputs, sensitivities

STRENGTHS = (0.0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85)
# A gain applied at run time costs a pass over the values, so it must cut the error to this share.
GAIN_PAYOFF = 0.5
# On new images a smoothed tensor loses far more to clipping than to rounding. An MLP's hidden
# values have little precision to spare.
SMOOTHED_HEADROOM = 2.0
HIDDEN_HEADROOM = 1.3
SPARSE_HEADROOM = 1.5


@dataclass(frozen=True)
class QuantizationPoint:
    """A tensor that is rounded: the layers that read it, and the one that can rescale it.

    After the last attention there is only a row or two for each image. Such a `sparse` one shows
    too little of each channel to trust. `headroom` widens a static range once it is smoothed.
    """

    consumers: tuple[str, ...]
    producer: nn.LayerNorm | nn.Linear | None = None
    sparse: bool = False
    headroom: float = SMOOTHED_HEADROOM


def quantization_points(network: ViT) -> list[QuantizationPoint]:
    """Only linear layers' inputs. The residual stream, LayerNorm and softmax stay in float."""
    found = [QuantizationPoint(("embed",), headroom=1)]
    for index, block in enumerate(network.blocks):
        is_last = block is network.blocks[-1] and network.readout == "tokens"
        found += _block_points(block, f"layers.{index}", is_last)
    if network.head:
        found.append(QuantizationPoint(("head",), sparse=network.readout != "map"))
    return found


def _block_points(block: Block, name: str, is_last: bool) -> Iterator[QuantizationPoint]:
    before_qkv: nn.LayerNorm | nn.Linear = block.norm1
    if isinstance(block.qkv_basis, nn.Linear):
        yield QuantizationPoint((f"{name}.qkv_basis",), block.norm1)
        before_qkv = block.qkv_basis
    yield QuantizationPoint((f"{name}.key", f"{name}.value", f"{name}.query"), before_qkv)
    # Attention rows sum to one, so a shift or factor on the values passes straight through.
    yield QuantizationPoint((f"{name}.proj",), block.value, is_last)
    before_fc1: nn.LayerNorm | nn.Linear = block.norm2
    if isinstance(block.fc1_basis, nn.Linear):
        yield QuantizationPoint((f"{name}.fc1_basis",), block.norm2, is_last)
        before_fc1 = block.fc1_basis
    yield QuantizationPoint((f"{name}.fc1",), before_fc1, is_last)
    yield QuantizationPoint((f"{name}.fc2",), None, is_last, HIDDEN_HEADROOM)
    if isinstance(block.fc2_basis, nn.Linear):
        yield QuantizationPoint((f"{name}.fc2_basis",), block.fc2, is_last)


def smooth(
    network: ViT, point: QuantizationPoint, statistics: ChannelStatistics, scheme: Scheme
) -> Tensor | None:
    """Smooth it as strongly as gives least error. Give the gain if it cannot be folded."""
    consumers = [network.linear(name) for name in point.consumers]
    weight = torch.cat([consumer.weight for consumer in consumers])
    shift = statistics.mean if point.producer else torch.zeros(weight.shape[1])
    low, high = statistics.low - shift, statistics.high - shift
    reach, weight_reach = _floored(torch.maximum(high, -low)), _floored(weight.norm(dim=0))
    choices = [torch.ones_like(reach)]
    choices += [reach**strength / weight_reach ** (1 - strength) for strength in STRENGTHS]
    errors = torch.stack(
        [_output_error(weight, low, high, statistics.variance, each, scheme) for each in choices]
    )
    factors = choices[int(errors.argmin())]
    factors = factors / factors.median()
    if point.producer is None:
        return 1 / factors if errors.min() < GAIN_PAYOFF * errors[0] else None
    point.producer.bias.data = (point.producer.bias - shift) / factors
    point.producer.weight.data = (point.producer.weight.t() / factors).t().contiguous()
    for consumer in consumers:
        consumer.bias.data = consumer.bias + consumer.weight @ shift
        consumer.weight.data = consumer.weight * factors
    return None


def _output_error(
    weight: Tensor, low: Tensor, high: Tensor, variance: Tensor, factors: Tensor, scheme: Scheme
) -> Tensor:
    """The expected squared error of the outputs. Rounding to a step adds step^2 / 12 of noise."""
    step = scheme.activation_step((low / factors).min(), (high / factors).max())
    input_noise = torch.minimum((step * factors) ** 2 / 12, variance)
    weight_noise = scheme.weight_scale(weight * factors).square().sum() / 12
    return input_noise @ weight.square().sum(0) + weight_noise * (variance / factors**2).sum()


def _floored(sizes: Tensor) -> Tensor:
    """A channel that calibration saw silent must not be amplified without bound."""
    return sizes.clamp(min=float(sizes.median()) / 8 + 1e-8)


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
        def effects(
            name: str, values: Tensor, gradient: Tensor, images: int
        ) -> list[tuple[str, Tensor]]:
            return [(name, effect_of(self._layers[name].rounding_error(values), gradient, images))]

        batches = self._batches("Weighing layers", self._last_quarter, 2)
        seed = self._context.calibration.seed
        run = layer_outputs(self._model.network, self._modules)
        found = sensitivities(run, self._model.card.task, batches, effects, seed)
        return {name: float(found[name]) for name in self._modules if name in found}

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
