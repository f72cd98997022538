"""What a target asks of quantized numbers, and the arithmetic that gives it."""

from dataclasses import dataclass

import torch
from torch import Tensor

SMALLEST_SCALE = 1e-10
ACTIVATION_LEVELS = 255


@dataclass(frozen=True)
class Scheme:
    """Weights are symmetric, one scale for each output channel, within +-`weight_limit`.

    Activations are uint8, with one scale and zero point for each tensor.
    """

    name: str
    weight_limit: int

    def weight_scale(self, weight: Tensor) -> Tensor:
        return (weight.flatten(1).abs().amax(1) / self.weight_limit).clamp(min=SMALLEST_SCALE)

    def weight_codes(self, weight: Tensor, scale: Tensor) -> Tensor:
        steps = weight / per_channel(scale, weight)
        return steps.round().clamp(-self.weight_limit, self.weight_limit)

    def round_weight(self, weight: Tensor, scale: Tensor) -> Tensor:
        return self.weight_codes(weight, scale) * per_channel(scale, weight)


# x86 without VNNI adds two uint8 x int8 products in 16 bits. 2 x 255 x 64 still fits.
CPU_SCHEME = Scheme("cpu-u8-s7", weight_limit=64)


def per_channel(values: Tensor, weight: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (weight.ndim - 1))


def activation_grid(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point that cover a range, widened so that zero is exact."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = ((high - low) / ACTIVATION_LEVELS).clamp(min=SMALLEST_SCALE)
    return scale, (-low / scale).round().clamp(0, ACTIVATION_LEVELS)


def round_activation(values: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    codes = torch.round(values / scale) + zero_point
    return (codes.clamp(0, ACTIVATION_LEVELS) - zero_point) * scale
