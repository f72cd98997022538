"""The interface of a kind of output."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import minimize_scalar

from vitedge.outputs.figures import Answers, Metrics
from vitedge.runtime.gate import Gate

if TYPE_CHECKING:
    from torch import Generator, Tensor

# A model is surest of images like its training set; softening lets the runners-up count too.
TEMPERATURE = 2.0


class OutputKind(ABC):
    """`logits`, `truth` and every result but `metrics` have a row for each image."""

    @abstractmethod
    def decode(self, logits: Tensor) -> Tensor:
        """The answers, in the form that `truth` has."""

    @abstractmethod
    def loss(self, logits: Tensor, truth: Tensor, smoothing: float = 0) -> Tensor: ...

    @abstractmethod
    def soft_errors(self, logits: Tensor, truth: Tensor) -> Tensor:
        """From 0 to 1. A near miss counts in part, which makes a difference steadier."""

    @abstractmethod
    def regression_targets(self, truth: Tensor, outputs: int) -> Tensor:
        """What a linear probe is fitted to by least squares."""

    @abstractmethod
    def divergence(
        self, teacher: Tensor, logits: Tensor, temperature: float = TEMPERATURE
    ) -> Tensor:
        """How far the answers are from those of the `teacher` logits."""

    @abstractmethod
    def fisher_direction(self, logits: Tensor, generator: Generator) -> Tensor:
        """A random vector whose covariance is the Hessian of the divergence at these logits."""

    @abstractmethod
    def expected_losses(self, teacher: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """The share of a right answer that is lost, if the teacher's probabilities are true."""

    @abstractmethod
    def chance_right(self, judge: Tensor, logits: Tensor) -> Tensor:
        """Of each answer, if the probabilities of the `judge` logits are true."""

    @abstractmethod
    def metrics(
        self,
        answers: Answers,
        truth: Sequence[int],
        labels: Sequence[str],
        gate: Gate | None,
        lost: np.ndarray | None = None,
    ) -> Metrics:
        """`lost` is 1 where only the reference model was right, and -1 where only this one was."""

    def percent_right(self, logits: Tensor, truth: Tensor) -> float:
        return 100 * float((self.decode(logits) == truth).float().mean())

    def fit_temperature(
        self,
        logits: Tensor,
        truth: Tensor,
        weights: Tensor | None = None,
        smoothing: float | None = None,
    ) -> tuple[float, float]:
        """Temperature scaling (Guo et al., 2017): the divisor with the least loss, and that loss.

        By default one image is taken to be wrong, or a faultless set would ask for certainty.
        """
        smoothing = 1 / (len(truth) + 2) if smoothing is None else smoothing
        logits = logits.double()

        def mean_loss(log_temperature: float) -> float:
            each = self.loss(logits / math.exp(log_temperature), truth, smoothing)
            return float(each.mean() if weights is None else (each * weights).sum() / weights.sum())

        best = minimize_scalar(mean_loss, bounds=(-7.0, 7.0), options={"xatol": 1e-4})
        return math.exp(best.x), float(best.fun)
