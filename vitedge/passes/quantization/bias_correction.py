"""Bias correction (Nagel et al., 2019) for a linear layer, from its measured mean input."""

from torch import Tensor


def bias_shift(
    weight: Tensor, rounded_weight: Tensor, mean: Tensor, rounded_mean: Tensor | None = None
) -> Tensor:
    """What cancels each output's mean error. With `rounded_mean`, that of the input's too."""
    if rounded_mean is None:
        return (weight - rounded_weight) @ mean
    return weight @ mean - rounded_weight @ rounded_mean
