"""Rounding to a grid, with the gradients that let both the values and the step be learned."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Limit = Tensor | int
Nearest = Callable[[Tensor], Tensor]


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
