"""The sensitivity of layers: the divergence that changing each one alone causes, to second order.

This is the Fisher approximation of BRECQ (Li et al., 2021). Ours samples the model's own
probabilities in place of labels, and keeps the terms off the diagonal.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from vitedge.calibrate.hooks import observe_gradients
from vitedge.models.model import Model

# From a layer's name, its input, the gradient at its output and the batch size: a row an image.
Divergences = Callable[[str, Tensor, Tensor, int], Tensor]


def sensitivities(
    model: Model,
    layers: Mapping[str, nn.Module],
    batches: Iterable[Tensor],
    divergences: Divergences,
    seed: int = 0,
) -> dict[str, Tensor]:
    """For each layer, the mean of its rows."""
    rows = defaultdict[str, list[Tensor]](list)

    def see(name: str, values: Tensor, gradient: Tensor, images: int) -> None:
        rows[name].append(divergences(name, values, gradient, images).detach())

    observe_gradients(model, layers, batches, see, seed)
    return {name: torch.cat(rows[name]).mean(0) for name in layers if name in rows}


def divergence_from(error: Tensor, gradient: Tensor, images: int) -> Tensor:
    """For each image, that which adding `error` to a layer's output causes."""
    return (gradient * error).reshape(images, -1).sum(1).square() / 2
