"""One class for each image, by softmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import softmax

from vitedge.outputs.class_metrics import accuracy, calibration_error, class_figures, gate_figures
from vitedge.outputs.figures import Answers, Metrics
from vitedge.outputs.kind import TEMPERATURE, OutputKind
from vitedge.runtime.gate import Gate

if TYPE_CHECKING:
    from torch import Generator, Tensor

SOFT_ERROR_SLOPE = 2.0
# Label smoothing leaves probability on classes that are never right, which would hide some loss.
PLAUSIBLE_CLASSES = 20
# Few images are near a decision boundary, so each is counted many times with this much noise added.
LOGIT_NOISE, NOISE_DRAWS = 0.5, 64


class SingleLabel(OutputKind):
    def decode(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def loss(self, logits: Tensor, truth: Tensor, smoothing: float = 0) -> Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, truth, reduction="none", label_smoothing=smoothing)

    def soft_errors(self, logits: Tensor, truth: Tensor) -> Tensor:
        best_wrong = logits.scatter(1, truth[:, None], -np.inf).amax(1)
        return (SOFT_ERROR_SLOPE * (best_wrong - logits.gather(1, truth[:, None])[:, 0])).sigmoid()

    def regression_targets(self, truth: Tensor, outputs: int) -> Tensor:
        """One-hot, and centred so that half precision wastes no bits on a shared offset."""
        return truth.new_zeros(len(truth), outputs).scatter(1, truth[:, None], 1) - 1 / outputs

    def divergence(
        self, teacher: Tensor, logits: Tensor, temperature: float = TEMPERATURE
    ) -> Tensor:
        """The KL divergence between the softened probabilities."""
        expected, found = ((side / temperature).log_softmax(1) for side in (teacher, logits))
        return (expected.exp() * (expected - found)).sum(1)

    def fisher_direction(self, logits: Tensor, generator: Generator) -> Tensor:
        """Its covariance is diag(p) - p p^T."""
        probs = logits.softmax(1)
        signs = logits.new_empty(logits.shape).random_(2, generator=generator) * 2 - 1
        signed = probs.sqrt() * signs
        return signed - probs * signed.sum(1, keepdim=True)

    def expected_losses(self, teacher: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Giving a class of probability 0.3 in place of one of 0.4 loses 0.1."""
        ranks = teacher.copy()
        ranks[np.arange(len(logits)), logits.argmax(1)] = np.inf
        classes = np.argsort(-ranks, axis=1)[:, :PLAUSIBLE_CLASSES]
        before, after = (np.take_along_axis(side, classes, 1) for side in (teacher, logits))
        noise = LOGIT_NOISE * np.random.default_rng(0).standard_normal((NOISE_DRAWS, *before.shape))
        probs, given = softmax(before + noise, axis=2), (after + noise).argmax(2, keepdims=True)
        return np.asarray((probs.max(2) - np.take_along_axis(probs, given, 2)[..., 0]).mean(0))

    def chance_right(self, judge: Tensor, logits: Tensor) -> Tensor:
        plausible = judge.topk(min(PLAUSIBLE_CLASSES, judge.shape[1]))
        is_given = plausible.indices == self.decode(logits)[:, None]
        return (plausible.values.softmax(1) * is_given).sum(1)

    def metrics(
        self,
        answers: Answers,
        truth: Sequence[int],
        labels: Sequence[str],
        gate: Gate | None,
        lost: np.ndarray | None = None,
    ) -> Metrics:
        return Metrics(
            **dict(accuracy(answers.best, truth)),
            calibration_error=calibration_error(answers, truth),
            gate=gate_figures(answers, truth, gate),
            classes=class_figures(answers, truth, labels, lost),
        )


SINGLE_LABEL = SingleLabel()
