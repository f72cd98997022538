"""Which images calibrate, and statistics of them whose size does not grow with their number."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from vitedge.data.folders import ImageFile, batches
from vitedge.data.roles import classes_in_turn, draw
from vitedge.models.quantization import CPU_SCHEME, Scheme
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.messages import InputError, VitedgeError
from vitedge.support.settings import Settings

RangeMethod = Literal["minmax", "percentile", "mse"]

BINS = 4096
MSE_CANDIDATES = 40
# histc counts in float32, which is exact only this far.
VALUES_AT_ONCE = 2**24
BATCH_SIZE = 4
COVARIANCE_BANDS = 6
MIN_RIDGE = 0.01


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


class Calibration(Settings):
    """`images` set the ranges. Pruning fits far more numbers, so it has a count of its own."""

    images: int = Field(96, ge=1, strict=True)
    pruning_images: int = Field(192, ge=1, strict=True)
    draw: Literal["by_class", "random"] = "by_class"
    seed: int = Field(0, ge=0, lt=2**32, strict=True)
    range: RangeMethod = "mse"
    percentile: float = Field(99.999, gt=50, le=100)

    def observer(self, scheme: Scheme) -> RangeObserver:
        return RangeObserver(self.range, self.percentile, scheme)


class CalibrationImages:
    """Non-test images in their drawn order. It remembers which of them a pass has read."""

    def __init__(self, pool: Sequence[ImageFile], calibration: Calibration) -> None:
        self.order = draw(pool, None, calibration.seed)
        if calibration.draw == "by_class":
            self.order = classes_in_turn(self.order)
        self.used: set[str] = set()

    def __len__(self) -> int:
        return len(self.order)

    def batches(
        self,
        count: int,
        preprocessing: Preprocessing,
        description: str,
        size: int = BATCH_SIZE,
        start: int = 0,
    ) -> Iterator[Tensor]:
        if not self.order:
            raise InputError("This needs images to calibrate on. Give --calibration DIR.")
        chosen = self.order[start : start + count]
        self.used.update(image.digest for image in chosen)
        return map(torch.from_numpy, batches(chosen, preprocessing, size, description))


class ChannelStatistics:
    def __init__(self, channels: int) -> None:
        self.low = torch.full((channels,), torch.inf)
        self.high = torch.full((channels,), -torch.inf)
        self.rows = 0
        self._sum = torch.zeros(channels, dtype=torch.float64)
        self._squares = torch.zeros(channels, dtype=torch.float64)

    def update(self, rows: Tensor) -> None:
        torch.minimum(self.low, rows.amin(0), out=self.low)
        torch.maximum(self.high, rows.amax(0), out=self.high)
        self.rows += len(rows)
        self._sum += rows.sum(0)
        self._squares += rows.square().sum(0)

    @property
    def mean(self) -> Tensor:
        return (self._sum / self.rows).float()

    @property
    def variance(self) -> Tensor:
        return (self._squares / self.rows - (self._sum / self.rows) ** 2).clamp(min=0).float()


class Covariance:
    def __init__(self, channels: int) -> None:
        self.rows = 0
        self._origin = torch.zeros(channels)
        self._sum = torch.zeros(channels)
        self._products = torch.zeros(channels, channels)

    def update(self, rows: Tensor) -> None:
        if not self.rows:
            self._origin = rows.mean(0)  # sums around the mean lose far less to rounding
        rows = rows - self._origin
        self.rows += len(rows)
        self._sum += rows.sum(0)
        # The matrix is symmetric, so only bands of its upper half are computed.
        band = -(-rows.shape[1] // COVARIANCE_BANDS)
        for start in range(0, rows.shape[1], band):
            part = rows[:, start : start + band]
            self._products[start : start + band, start:].addmm_(part.T, rows[:, start:])

    @property
    def mean(self) -> Tensor:
        return self._origin + self._sum / self.rows

    def matrix(self) -> Tensor:
        products = self._products.triu() + self._products.triu(1).T
        offset = self._sum / self.rows
        return products.div_(self.rows).addr_(offset, offset, alpha=-1)

    def ridged(self, unseen: float = 0) -> Tensor:
        """Fewer rows for each channel make chance correlations likelier, so they get more ridge.

        `unseen` credits each channel with variance that the rows may have missed.
        """
        matrix = self.matrix().double()
        variances = matrix.diagonal()
        ridge = MIN_RIDGE + len(matrix) / self.rows / 2
        floor = 1e-4 + min(1.0, unseen * len(matrix) / self.rows)
        variances += ridge * variances + floor * variances.mean() + 1e-12
        return matrix
