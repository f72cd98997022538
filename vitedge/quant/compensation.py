"""Rounding a layer's weights so that their errors cancel in its outputs.

This is GPTQ (Frantar et al., 2023), which minimises what AdaRound (Nagel et al., 2020) learns to.
"""

import torch
from torch import Tensor

from vitedge.quant.scheme import Scheme

COLUMNS_AT_ONCE = 64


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
