"""Making up for rounding in a traced graph: in each layer's weights, and then in its outputs.

Rounding a layer's weights so that their errors cancel in its outputs.

This is GPTQ (Frantar et al., 2023), which minimises what AdaRound (Nagel et al., 2020) learns to.

Giving each layer's outputs the means and the spreads that they had in float.

The means are iterative bias correction (Finkelstein et al., 2019). Alone, that shrinks the signal
a little in every layer, as the noise that an activation rectifies is taken out of the next bias.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from vitedge.models.graphs.quantized import LayerWeights, QuantizedGraph
from vitedge.models.graphs.traced import TracedGraph
from vitedge.models.quantization import Scheme, per_channel

COLUMNS_AT_ONCE = 64
MAX_FACTOR = 1.25
# A channel with less than this share of its layer's mean variance is hardly rescaled.
QUIET_SHARE = 0.01
# A spread from few rows, as a head or a small map has, is mostly noise.
HALF_TRUSTED_ROWS = 500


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
