"""Running statistics of rows of channels. Their size does not depend on how many rows came."""

import torch
from torch import Tensor

COVARIANCE_BANDS = 6
MIN_RIDGE = 0.01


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
