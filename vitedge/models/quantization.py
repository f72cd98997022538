"""What a target asks of quantized numbers, and linear layers that compute that in float."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn, uint8
from torch.nn import functional

from vitedge.runtime.machine import X86_WEIGHT_LIMIT

Limit = Tensor | int
Nearest = Callable[[Tensor], Tensor]
SMALLEST_SCALE = 1e-10
SMALLEST_HALF_SCALE = 2.0**-20
ACTIVATION_LEVELS = 255
FP8_LIMIT = 448
INT4_LIMIT = 7
CLIPPING_SHARES = tuple(share / 100 for share in range(100, 29, -5))
CODE_RANGES = {"uint8": (0, 255), "int8": (-128, 127), "fp8": (-FP8_LIMIT, FP8_LIMIT)}
ActivationMode = Literal["static", "dynamic"]


def to_grid(values: Tensor, scale: Tensor, least: Limit, most: Limit, nearest: Nearest) -> Tensor:
    """`least` and `most` count steps of `scale`."""
    if torch.is_grad_enabled() and (values.requires_grad or scale.requires_grad):
        rounded: Tensor = _LearnedStep.apply(values, scale, least, most, nearest)
        return rounded
    return nearest(_clipped(values / scale, least, most)) * scale


def _clipped(steps: Tensor, least: Limit, most: Limit) -> Tensor:
    return steps.clamp_min(least).clamp_max_(most)


class _LearnedStep(torch.autograd.Function):
    """LSQ's gradient (Esser et al., 2020). Written out, it takes half of autograd's passes."""

    @staticmethod
    def forward(
        kept: Any, values: Tensor, scale: Tensor, least: Limit, most: Limit, nearest: Nearest
    ) -> Tensor:
        steps = values / scale
        clipped = _clipped(steps, least, most)
        codes = nearest(clipped)
        inside = clipped.eq_(steps)
        slope = torch.addcmul(codes, steps, inside, value=-1) if scale.requires_grad else None
        kept.save_for_backward(inside, slope)
        kept.scale_shape = scale.shape
        return codes.mul_(scale)

    @staticmethod
    def backward(kept: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inside, slope = kept.saved_tensors
        of_scale = None if slope is None else (gradient * slope).sum_to_size(kept.scale_shape)
        return gradient * inside, of_scale, None, None, None


@dataclass(frozen=True)
class Scheme:
    """Weights are symmetric, within +-`weight_limit`. Activations have one scale for each tensor.

    Only "uint8" activations have a zero point. The others are for GPUs, and their scales are exact
    in half precision, so that one checkpoint serves both float32 and float16 graphs.

    With a `group`, activations stay in float, and that many weights share a scale and a zero point.
    """

    name: str
    weight_limit: int
    activations: Literal["uint8", "int8", "fp8", "float"] = "uint8"
    group: int = 0

    @property
    def precision(self) -> str:
        if self.group:
            return f"int{self.bits}"
        return "fp8" if self.activations == "fp8" else "int8"

    @property
    def bits(self) -> int:
        return 4 if self.weight_limit == INT4_LIMIT else 8

    @property
    def weights(self) -> str:
        return "int4" if self.weight_limit == INT4_LIMIT else self.precision

    def with_4_bit_weights(self) -> "Scheme":
        return replace(self, name=f"{self.name}-w4", weight_limit=INT4_LIMIT)

    def with_full_range(self) -> "Scheme":
        """For a depthwise convolution, whose kernels widen each product before they add."""
        return replace(self, weight_limit=127)

    @property
    def symmetric(self) -> bool:
        return self.activations != "uint8"

    def weight_scale(self, weight: Tensor) -> Tensor:
        """One for each output channel. FP8 has the range to share one, as its kernels want."""
        reach = weight.flatten(1).abs().amax(1)
        reach = reach.max().repeat(len(reach)) if self.precision == "fp8" else reach
        return self.usable(reach / self.weight_limit)

    def clipped_weight_scale(self, weight: Tensor, importance: Tensor) -> Tensor:
        """With few levels it pays to clip. `importance` is each input's variance."""
        weight = weight.flatten(1)
        widest = self.weight_scale(weight)
        choices = torch.stack([self.usable(widest * share) for share in CLIPPING_SHARES])
        errors = [(weight - self.round_weight(weight, s)).square() @ importance for s in choices]
        return choices.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]

    def weight_codes(self, weight: Tensor, scale: Tensor) -> Tensor:
        steps = weight / per_channel(scale, weight)
        return self._nearest(steps.clamp(-self.weight_limit, self.weight_limit))

    def round_weight(self, weight: Tensor, scale: Tensor) -> Tensor:
        limit = self.weight_limit
        return to_grid(weight, per_channel(scale, weight), -limit, limit, self._nearest)

    def activation_step(self, low: Tensor, high: Tensor) -> Tensor:
        """The scale that covers a range, widened so that zero is exact."""
        low, high = low.clamp(max=0), high.clamp(min=0)
        if self.symmetric:
            return torch.maximum(-low, high) / CODE_RANGES[self.activations][1]
        return (high - low) / ACTIVATION_LEVELS

    def activation_grid(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and the zero point."""
        scale = self.usable(self.activation_step(low, high))
        if self.symmetric:
            return scale, torch.zeros_like(scale)
        return scale, (-low.clamp(max=0) / scale).round().clamp(0, ACTIVATION_LEVELS)

    def round_activation(self, values: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        least, most = CODE_RANGES[self.activations]
        return to_grid(values, scale, least - zero_point, most - zero_point, self._nearest)

    def _nearest(self, steps: Tensor) -> Tensor:
        if self.precision == "fp8":
            return steps.to(torch.float8_e4m3fn).to(steps.dtype)
        return steps.round()

    def usable(self, scale: Tensor) -> Tensor:
        if self.symmetric:
            scale = scale.clamp(min=SMALLEST_HALF_SCALE)
            # The gradient passes by the rounding, in which it could underflow.
            return scale.detach().half().to(scale.dtype) + (scale - scale.detach())
        return scale.clamp(min=SMALLEST_SCALE)


CPU_SCHEME = Scheme("cpu-u8-s7", weight_limit=X86_WEIGHT_LIMIT)
# The same numbers, but with ranges that are always static.
OPENVINO_SCHEME = Scheme("openvino-u8-s7", weight_limit=X86_WEIGHT_LIMIT)
# ARM's kernels add in 32 bits, with or without the dot-product instructions.
ARM_SCHEME = Scheme("arm-u8-s8", weight_limit=127)
GPU_SCHEMES = {
    "int8": Scheme("tensorrt-s8", weight_limit=127, activations="int8"),
    "fp8": Scheme("tensorrt-e4m3", weight_limit=FP8_LIMIT, activations="fp8"),
}

SCHEMES = {each.name: each for each in (CPU_SCHEME, OPENVINO_SCHEME, *GPU_SCHEMES.values())}


def weights_only_scheme(weights: str, group: int) -> Scheme:
    return Scheme(f"{weights}-g{group}", INT4_LIMIT if weights == "int4" else 127, "float", group)


def per_channel(values: Tensor, weight: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (weight.ndim - 1))


class LayerQuantization(BaseModel):
    """`gain` says that the input's channels are rescaled before rounding, at run time."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    scheme: Scheme
    mode: ActivationMode
    gain: bool = False


class QuantLinear(nn.Linear):
    """It keeps the float weight and bias untouched, with the scales and corrections beside them."""

    weight_scale: Tensor
    bias_shift: Tensor
    input_scale: Tensor
    input_zero_point: Tensor
    input_gain: Tensor

    def __init__(self, source: nn.Linear, quantization: LayerQuantization) -> None:
        super().__init__(source.in_features, source.out_features, device="meta")
        self.weight, self.bias = source.weight, source.bias
        self.quantization = quantization
        like = source.weight.detach()
        self.register_buffer("weight_scale", like.new_ones(self.out_features))
        self.register_buffer("bias_shift", like.new_zeros(self.out_features))
        if quantization.mode == "static":
            self.register_buffer("input_scale", like.new_ones(()))
            self.register_buffer("input_zero_point", like.new_zeros(()))
        if quantization.gain:
            self.register_buffer("input_gain", like.new_ones(self.in_features))

    def forward(self, input: Tensor) -> Tensor:
        bias = self.bias + self.bias_shift
        return functional.linear(self.round_input(input), self.rounded_weight(), bias)

    def rounding_error(self, values: Tensor) -> Tensor:
        return self.forward(values) - functional.linear(values, self.weight, self.bias)

    def rounded_weight(self) -> Tensor:
        return self.quantization.scheme.round_weight(self.gained_weight(), self.weight_scale)

    def gained_input(self, values: Tensor) -> Tensor:
        return values * self.input_gain if self.quantization.gain else values

    def gained_weight(self) -> Tensor:
        return self.weight / self.input_gain if self.quantization.gain else self.weight

    def weight_codes(self) -> Tensor:
        return self.quantization.scheme.weight_codes(self.gained_weight(), self.weight_scale)

    def round_input(self, values: Tensor) -> Tensor:
        values, scheme = self.gained_input(values), self.quantization.scheme
        if self.quantization.mode == "static":
            return scheme.round_activation(values, self.input_scale, self.input_zero_point)
        # Each image has a range of its own, as it has at batch 1.
        within = tuple(range(1, values.ndim))
        low, high = values.detach().amin(within, True), values.detach().amax(within, True)
        return scheme.round_activation(values, *scheme.activation_grid(low, high))


class GroupedLinear(nn.Linear):
    """It keeps the float weight and bias untouched. The codes are not just their rounding."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor
    bias_shift: Tensor

    def __init__(self, source: nn.Linear, quantization: LayerQuantization) -> None:
        super().__init__(source.in_features, source.out_features, device="meta")
        self.weight, self.bias = source.weight, source.bias
        self.quantization, self.group = quantization, quantization.scheme.group
        like, groups = source.weight.detach(), -(-self.in_features // self.group)
        self.register_buffer("codes", like.new_zeros(like.shape, dtype=uint8))
        self.register_buffer("scales", like.new_ones(self.out_features, groups))
        self.register_buffer("zero_points", like.new_zeros(self.out_features, groups, dtype=uint8))
        self.register_buffer("bias_shift", like.new_zeros(self.out_features))

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.rounded_weight(), self.bias + self.bias_shift)

    def rounded_weight(self) -> Tensor:
        return (self.codes - self._spread(self.zero_points.float())) * self._spread(self.scales)

    def set_codes(self, codes: Tensor, scales: Tensor, zero_points: Tensor) -> None:
        self.codes, self.zero_points = (x.to(uint8).contiguous() for x in (codes, zero_points))
        self.scales = scales.contiguous()

    def _spread(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self.group, dim=1)[:, : self.in_features]
