"""One class for each image, by softmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import softmax

from vitedge.data.folders import ImageFile
from vitedge.data.labels import class_indices
from vitedge.outputs.class_metrics import (
    calibration_error,
    class_figures,
    follow_threshold,
    gate_figures,
    top_k,
)
from vitedge.outputs.figures import Answers, Metrics, Outcomes
from vitedge.outputs.kind import (
    LOGIT_NOISE,
    SOFT_ERROR_SLOPE,
    TEMPERATURE,
    OutputKind,
    random_signs,
)
from vitedge.outputs.metrics import BALANCED, MACRO_F1, TOP_1
from vitedge.runtime.gate import Gate
from vitedge.runtime.inference.predictions import MAX_CLASSES_KEPT
from vitedge.runtime.output_kinds import CLASSES, class_logits

if TYPE_CHECKING:
    from torch import Generator, Tensor

# Label smoothing leaves probability on classes that are never right, which would hide some loss.
PLAUSIBLE_CLASSES = 20
NOISE_DRAWS = 64


class SingleLabel(OutputKind):
    name = CLASSES
    metrics = TOP_1, BALANCED, MACRO_F1
    gives_one_class = True

    def truth(
        self, images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
    ) -> list[int]:
        return class_indices(images, labels, synsets)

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
        signed = probs.sqrt() * random_signs(logits, generator)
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
        """Of each answer, if the probabilities of the `judge` logits are true."""
        plausible = judge.topk(min(PLAUSIBLE_CLASSES, judge.shape[1]))
        is_given = plausible.indices == self.decode(logits)[:, None]
        return (plausible.values.softmax(1) * is_given).sum(1)

    def draw_truth(self, judge: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """By the Gumbel-max trick."""
        judge = class_logits(judge)
        count = min(PLAUSIBLE_CLASSES, judge.shape[1])
        classes = np.argpartition(-judge, count - 1, axis=1)[:, :count]
        drawn = np.take_along_axis(judge, classes, 1) + random.gumbel(size=classes.shape)
        return np.asarray(classes[np.arange(len(judge)), drawn.argmax(1)])

    def squared_errors(self, teacher: Tensor, logits: Tensor) -> Tensor:
        """A shift of all logits changes nothing."""
        return (logits - teacher).var(-1, correction=0)

    def outcomes(
        self, logits: np.ndarray, truth: np.ndarray, original: np.ndarray | None = None
    ) -> Outcomes:
        return Outcomes(truth, class_logits(logits).argmax(1), _probabilities(logits))

    def scored(self, answers: Answers, truth: np.ndarray, original: Answers | None) -> Outcomes:
        return Outcomes(truth, answers.predicted, _probabilities(answers.outputs))

    def figures(
        self,
        answers: Answers,
        outcomes: Outcomes,
        labels: Sequence[str],
        gate: Gate | None = None,
        reference: Outcomes | None = None,
    ) -> Metrics:
        was_right = reference.right if reference else None
        truth, groups = outcomes.truth, outcomes.groups
        found = Metrics(
            **top_k(answers.best, truth, groups),
            images=len(outcomes),
            calibration_error=calibration_error(answers, truth),
            classes=class_figures(outcomes.predicted, truth, labels, was_right, groups),
        )
        for own, index in zip(found.classes, np.unique(truth), strict=True):
            if gate:
                follow_threshold(own, answers.passed[truth == index], gate, labels)
            if (is_unknown := answers.is_unknown) is not None:
                own.unknown = int(is_unknown[truth == index].sum())
        found.gate = gate_figures(answers, truth, gate, groups) if gate else None
        return found


def _probabilities(logits: np.ndarray) -> np.ndarray:
    """Of two classes only the second's, as scikit-learn takes them."""
    if not 0 < logits.shape[1] <= MAX_CLASSES_KEPT:
        return logits[:, :0]
    chances: np.ndarray = softmax(class_logits(logits).astype(np.float64), axis=1)
    return chances[:, 1] if chances.shape[1] == 2 else chances


SINGLE_LABEL = SingleLabel()
