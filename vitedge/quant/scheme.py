"""What a target asks of quantized numbers, and the arithmetic that gives it."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from vitedge.quant.rounding import to_grid
from vitedge.quant.rules import X86_WEIGHT_LIMIT

SMALLEST_SCALE = 1e-10
SMALLEST_HALF_SCALE = 2.0**-20
ACTIVATION_LEVELS = 255
FP8_LIMIT = 448
INT4_LIMIT = 7
CLIPPING_SHARES = tuple(share / 100 for share in range(100, 29, -5))
CODE_RANGES = {"uint8": (0, 255), "int8": (-128, 127), "fp8": (-FP8_LIMIT, FP8_LIMIT)}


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


def weights_only_scheme(weights: str, group: int) -> Scheme:
    return Scheme(f"{weights}-g{group}", INT4_LIMIT if weights == "int4" else 127, "float", group)


def per_channel(values: Tensor, weight: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (weight.ndim - 1))
