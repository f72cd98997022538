"""Any number of labels for each image, each by a sigmoid and a threshold of its own."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from vitedge.data.folders import NO_LABELS, ImageFile
from vitedge.data.labels import label_ticks
from vitedge.data.layouts import Labelling
from vitedge.runtime.decoding import Gate, sigmoid
from vitedge.tasks.figures import Metrics, Outcomes, Tallies, label_figures
from vitedge.tasks.metrics import MACRO_F1, MAP, average_precisions
from vitedge.tasks.task import MULTI_LABEL, SOFT_ERROR_SLOPE, TEMPERATURE, Task, random_signs

if TYPE_CHECKING:
    from torch import Generator, Tensor
# Of the way from guessing to a faultless score.
NEAR_CHANCE = 0.1


class MultiLabel(Task):
    """`truth` has a tick for each label. Thresholds are chances, and make up for rare labels."""

    name, decoder, answer = MULTI_LABEL, "labels", "labels"
    metrics = MAP, MACRO_F1
    labelling = Labelling(several=True)
    supports = frozenset(("thresholds",))

    def truth(
        self, images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
    ) -> list[list[bool]]:
        return label_ticks(images, labels)

    def ticks(self, truth: np.ndarray, labels: int) -> np.ndarray:
        return truth.astype(bool).reshape(-1, labels)

    def in_words(self, named: Sequence[str], labels: int, what: str = "") -> str:
        return super().in_words(named, labels, "labels, each read by a sigmoid")

    def decode(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() >= logits.new_tensor(self._thresholds)

    def loss(self, logits: Tensor, truth: Tensor, smoothing: float = 0) -> Tensor:
        """Binary cross-entropy, summed, so that it has about the size of one class's loss.

        The smoothing is shared among the labels, or it would drown a rare one.
        """
        from torch.nn.functional import binary_cross_entropy_with_logits

        share = smoothing / truth.shape[1]
        wanted = truth.to(logits.dtype) * (1 - share) + share / 2
        return binary_cross_entropy_with_logits(logits, wanted, reduction="none").sum(1)

    def soft_errors(self, logits: Tensor, truth: Tensor) -> Tensor:
        return (SOFT_ERROR_SLOPE * logits.where(~truth, -logits)).sigmoid().mean(1)

    def regression_targets(self, truth: Tensor, outputs: int) -> Tensor:
        return truth.float() - 0.5

    def midpoints(self, answers: Tensor, truth: Tensor) -> Tensor:
        """Halfway between the means with and without the label, as in a linear discriminant."""
        means = [(answers * side).sum(0) / side.sum(0) for side in (truth, ~truth)]
        return ((means[0] + means[1]) / 2).nan_to_num(0)

    def divergence(
        self, teacher: Tensor, logits: Tensor, temperature: float = TEMPERATURE
    ) -> Tensor:
        """The KL divergence between the softened probabilities, with the labels independent."""
        from torch.nn.functional import softplus

        teacher, logits = teacher / temperature, logits / temperature
        each = softplus(logits) - softplus(teacher) - teacher.sigmoid() * (logits - teacher)
        return each.sum(1)

    def fisher_direction(self, logits: Tensor, generator: Generator) -> Tensor:
        return (logits.sigmoid() * (-logits).sigmoid()).sqrt() * random_signs(logits, generator)

    def expected_losses(self, teacher: np.ndarray, logits: np.ndarray) -> np.ndarray:
        changed = (teacher > 0) != (logits > 0)
        return np.asarray((changed * abs(2 * sigmoid(teacher) - 1)).mean(1))

    def draw_truth(self, judge: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return np.asarray(random.random(judge.shape) < sigmoid(judge))

    def outcomes(
        self, logits: np.ndarray, truth: np.ndarray, original: np.ndarray | None = None
    ) -> Outcomes:
        chances = sigmoid(logits.astype(np.float64))
        return Outcomes(truth, chances >= self._thresholds, chances)

    def figures(
        self,
        tallies: Tallies,
        outcomes: Outcomes,
        labels: Sequence[str],
        gate: Gate | None = None,
        reference: Outcomes | None = None,
    ) -> Metrics:
        truth, predicted, found = outcomes.truth, outcomes.predicted, []
        thresholds = np.broadcast_to(self._thresholds, len(labels))
        precisions = average_precisions(truth, outcomes.scores)
        for at, precision in zip(np.flatnonzero(truth.any(0)).tolist(), precisions, strict=True):
            is_own, is_said = truth[:, at], predicted[:, at]
            was_right = reference.predicted[:, at] if reference else None
            own = label_figures(labels[at], is_own, is_said, was_right, outcomes.groups)
            own.average_precision, own.threshold = 100 * float(precision), float(thresholds[at])
            own.f1 = 200 * float((is_own & is_said).sum() / (is_own.sum() + is_said.sum()))
            found.append(own)
        return Metrics(images=len(outcomes), classes=found)

    def describe(self, answer: Any, labels: Sequence[str]) -> str:
        return " + ".join(labels[at] for at in np.flatnonzero(answer).tolist()) or NO_LABELS

    def weakness(self, name: str, measured: Metrics) -> str | None:
        """Guessing gives each label an average precision of its share of the images."""
        if not measured.classes:
            return "No test image has any label, so the score says nothing. Add images that do."
        chance = fmean(100 * each.images / measured.images for each in measured.classes)
        if (found := measured.metrics[MAP.name]) > chance + NEAR_CHANCE * (100 - chance):
            return None
        return (
            f"{name} scores {found:.1f}% mAP, and guessing gives {chance:.1f}%. Check the order of "
            "--labels, and that --mean and --std are the model's own."
        )

    def best_thresholds(self, tallies: Tallies, truth: np.ndarray) -> list[float]:
        """For each label, the one with the best F1 here. Where 0.5 is as good, it stays."""
        thresholds = []
        for column, is_own in zip(tallies["values"].T, truth.T, strict=True):
            levels = np.unique(column)
            cuts = np.concatenate([[0], (levels[1:] + levels[:-1]) / 2])
            hits, said = (
                len(x) - np.searchsorted(np.sort(x), cuts) for x in (column[is_own], column)
            )
            f1 = 2 * hits / np.maximum(is_own.sum() + said, 1)
            thresholds.append(float(sigmoid(cuts[f1.argmax()])))
        return thresholds
