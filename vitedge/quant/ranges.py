"""Choosing a tensor's range from a stream of batches, in constant memory."""

import math
from typing import Literal

import torch
from torch import Tensor

from vitedge.quant.scheme import CPU_SCHEME, Scheme
from vitedge.support.errors import VitedgeError

RangeMethod = Literal["minmax", "percentile", "mse"]

BINS = 4096
MSE_CANDIDATES = 40
# histc counts in float32, which is exact only this far.
VALUES_AT_ONCE = 2**24


class RangeObserver:
    """A histogram that doubles its span, merging bins exactly, whenever a value falls outside."""

    def __init__(self, method: RangeMethod, percentile: float, scheme: Scheme = CPU_SCHEME) -> None:
        # FP8 is as fine near zero whatever its range, so clipping would gain nothing.
        self._method = "minmax" if scheme.precision == "fp8" else method
        self._scheme = scheme
        self._tail = 1 - percentile / 100
        self._low = self._high = self._reach = 0.0
        self._counts = torch.zeros(BINS, dtype=torch.float64)

    def update(self, values: Tensor, stride: int = 1) -> None:
        """With a `stride`, only every so many values are counted. The extremes are still exact."""
        values = values.detach().float()
        low, high = map(float, torch.aminmax(values))
        if not math.isfinite(high - low):
            raise VitedgeError(
                "The model's activations are not finite, so they have no range. Check its weights."
            )
        self._low, self._high = min(self._low, low), max(self._high, high)
        extent = max(-self._low, self._high)
        if self._method == "minmax":
            return
        if extent == 0:
            self._counts[BINS // 2] += values.numel()
            return
        self._reach = self._reach or extent
        while self._reach < extent:
            merged = self._counts.view(-1, 2).sum(1)
            self._counts = torch.nn.functional.pad(merged, (BINS // 4, BINS // 4))
            self._reach *= 2
        for part in values.flatten()[::stride].split(VALUES_AT_ONCE):
            self._counts += stride * torch.histc(part, BINS, -self._reach, self._reach)

    def range(self) -> tuple[float, float]:
        if not self._reach:
            return self._low, self._high
        edges = torch.linspace(-self._reach, self._reach, BINS + 1, dtype=torch.float64)
        if self._method == "percentile":
            low, high = self._percentile_range(edges)
        else:
            low, high = self._least_error_range((edges[1:] + edges[:-1]) / 2)
        return max(low, self._low), min(high, self._high)

    def _percentile_range(self, edges: Tensor) -> tuple[float, float]:
        share_below = self._counts.cumsum(0) / self._counts.sum()
        first = int((share_below <= self._tail).sum())
        last = int((share_below < 1 - self._tail).sum())
        return float(edges[first]), float(edges[min(last + 1, BINS)])

    def _least_error_range(self, centres: Tensor) -> tuple[float, float]:
        """Trade the error of clipping each tail against that of rounding, a step squared / 12."""
        shares = torch.logspace(-1.5, 0, MSE_CANDIDATES, dtype=torch.float64)
        lows, highs = self._low * shares, self._high * shares
        clipped_below = (lows[:, None] - centres).clamp(min=0).square() @ self._counts
        clipped_above = (centres - highs[:, None]).clamp(min=0).square() @ self._counts
        steps = self._scheme.activation_step(lows[:, None], highs)
        errors = clipped_below[:, None] + clipped_above + self._counts.sum() * steps.square() / 12
        low, high = divmod(int(errors.argmin()), MSE_CANDIDATES)
        return float(lows[low]), float(highs[high])
