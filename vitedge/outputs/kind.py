"""The interface of a kind of output."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy.optimize import minimize_scalar

from vitedge.data.folders import ImageFile
from vitedge.outputs.figures import UNLABELLED, Answers, Metrics, Outcomes
from vitedge.outputs.metrics import Metric
from vitedge.runtime.gate import Gate

if TYPE_CHECKING:
    from torch import Generator, Tensor

# A model is surest of images like its training set; softening lets the runners-up count too.
TEMPERATURE = 2.0
LOGIT_NOISE = 0.5
SOFT_ERROR_SLOPE = 2.0


class OutputKind(ABC):
    """`logits` are a model's outputs, of whatever kind. They and `truth` have a row for each image.

    `metrics` are those that suit it, the default first. If it `gives_one_class`, it can have a
    pass/reject threshold, and be a stage of a cascade.
    """

    name: ClassVar[str]
    metrics: ClassVar[tuple[Metric, ...]]
    gives_one_class: ClassVar[bool] = False

    @abstractmethod
    def truth(
        self, images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
    ) -> list[Any]:
        """The right answer for each image. Labels that the model lacks are refused."""

    def head_width(self, labels: Sequence[str]) -> int:
        return len(labels)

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

    def draw_truth(self, judge: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Labels at random, as likely as the `judge` logits make them."""
        return np.full(len(judge), UNLABELLED)

    def noise(self, logits: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Few images are near a boundary, so an estimate counts each many times with this."""
        return LOGIT_NOISE * random.standard_normal(logits.shape, np.float32)

    def squared_errors(self, teacher: Tensor, logits: Tensor) -> Tensor:
        """Unlike the divergence, it is no larger for an image near a decision boundary."""
        return (logits - teacher).square().mean(-1)

    @abstractmethod
    def outcomes(
        self, logits: np.ndarray, truth: np.ndarray, original: np.ndarray | None = None
    ) -> Outcomes:
        """`original` has the outputs that these are meant to match, if any."""

    def scored(self, answers: Answers, truth: np.ndarray, original: Answers | None) -> Outcomes:
        return self.outcomes(answers.outputs, truth, original.outputs if original else None)

    @abstractmethod
    def figures(
        self,
        answers: Answers,
        outcomes: Outcomes,
        labels: Sequence[str],
        gate: Gate | None = None,
        reference: Outcomes | None = None,
    ) -> Metrics:
        """Those that only this kind has. Each class is compared with that of any `reference`."""

    def describe(self, answer: Any, labels: Sequence[str]) -> str:
        """A row of `truth`, or of `predicted`, in words."""
        return labels[int(answer)]

    def image_weights(self, truth: Tensor, by_class: Tensor) -> Tensor:
        return by_class[truth]

    def midpoints(self, answers: Tensor, truth: Tensor) -> Tensor:
        """Where each output of a least-squares fit turns from no to yes."""
        return answers.new_zeros(answers.shape[1])

    def percent_right(self, logits: Tensor, truth: Tensor) -> float:
        return 100 * float(self.is_right(logits, truth).float().mean())

    def is_right(self, logits: Tensor, truth: Tensor) -> Tensor:
        return (self.decode(logits) == truth).reshape(len(truth), -1).all(1)

    def agreement(self, logits: Tensor, teacher: Tensor) -> Tensor:
        """With the teacher's answer, from 0 to 1."""
        return self.is_right(logits, self.decode(teacher)).float()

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


def random_signs(like: Tensor, generator: Generator) -> Tensor:
    return like.new_empty(like.shape).random_(2, generator=generator) * 2 - 1
