"""A vector for each image, which is compared with others by cosine, as in retrieval."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.outputs.class_metrics import class_figures
from vitedge.outputs.figures import UNLABELLED, Answers, Metrics, Outcomes
from vitedge.outputs.kind import TEMPERATURE, OutputKind, random_signs
from vitedge.outputs.metrics import COSINE, RECALL_AT_1
from vitedge.runtime.gate import Gate
from vitedge.runtime.output_kinds import EMBEDDING

if TYPE_CHECKING:
    from torch import Generator, Tensor

# The divergence is this many times the cosine distance, so that a layer which costs half a point of
# cosine is as sensitive as one that passes the limit on a classifier's KL divergence.
CONCENTRATION = 2.0
# A near miss is one by less than this share of the usual gap from a nearest to a median cosine.
NEAR_MISS = 0.03
COSINES_AT_ONCE = 4_000_000


class Embedding(OutputKind):
    """Each image is looked up among the others that are given with it.

    `truth` numbers the classes of the images, which the model need not know. Only a head is fitted
    to other embeddings instead, which `loss` and `regression_targets` take as their `truth`.
    """

    name = EMBEDDING
    metrics = RECALL_AT_1, COSINE

    def truth(
        self, images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
    ) -> list[int]:
        numbers = {name: at for at, name in enumerate(classes_in(images))}
        return [numbers.get(image.class_name, UNLABELLED) for image in images]

    def decode(self, logits: Tensor) -> Tensor:
        return logits

    def agreement(self, logits: Tensor, teacher: Tensor) -> Tensor:
        return (_unit(teacher) * _unit(logits)).sum(-1)

    def is_right(self, logits: Tensor, truth: Tensor) -> Tensor:
        return truth[truth.new_tensor(nearest_neighbours(logits.numpy()))] == truth

    def loss(self, logits: Tensor, truth: Tensor, smoothing: float = 0) -> Tensor:
        return 1 - self.agreement(logits, truth)

    def fit_temperature(
        self,
        logits: Tensor,
        truth: Tensor,
        weights: Tensor | None = None,
        smoothing: float | None = None,
    ) -> tuple[float, float]:
        return 1.0, float(self.loss(logits, truth).mean())

    def soft_errors(self, logits: Tensor, truth: Tensor) -> Tensor:
        classes, margins, gaps = truth.numpy(), [], []
        for rows, cosines in _cosines(logits.numpy()):
            is_same = classes[rows, None] == classes
            right, wrong = (np.where(side, cosines, -2).max(1) for side in (is_same, ~is_same))
            margins.append(wrong - right)
            gaps.append(cosines.max(1) - np.median(cosines, axis=1))
        scale = NEAR_MISS * np.concatenate(gaps).mean() + 1e-9
        return logits.new_tensor(np.concatenate(margins) / scale).sigmoid()

    def regression_targets(self, truth: Tensor, outputs: int) -> Tensor:
        return truth

    def image_weights(self, truth: Tensor, by_class: Tensor) -> Tensor:
        return by_class.new_ones(len(truth))

    def divergence(
        self, teacher: Tensor, logits: Tensor, temperature: float = TEMPERATURE
    ) -> Tensor:
        """The KL divergence between von Mises-Fisher distributions around the two."""
        return CONCENTRATION * self.squared_errors(teacher, logits) / 2

    def squared_errors(self, teacher: Tensor, logits: Tensor) -> Tensor:
        return (_unit(teacher) - _unit(logits)).square().sum(-1)

    def fisher_direction(self, logits: Tensor, generator: Generator) -> Tensor:
        """Only a move across the embedding turns it."""
        signs, along = random_signs(logits, generator), _unit(logits)
        across = signs - along * (signs * along).sum(1, keepdim=True)
        return (
            math.sqrt(CONCENTRATION)
            * across
            / logits.square().sum(1, keepdim=True).sqrt().clamp(1e-12)
        )

    def expected_losses(self, teacher: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """By the teacher's cosines, the nearest neighbour is worth 1, and the median image 0."""
        chosen, lost = nearest_neighbours(logits), []
        for rows, cosines in _cosines(teacher):
            best, given = cosines.max(1), np.take_along_axis(cosines, chosen[rows, None], 1)[:, 0]
            lost.append((best - given) / (best - np.median(cosines, axis=1) + 1e-9))
        return np.concatenate(lost).clip(0, 1)

    def noise(self, logits: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return np.zeros(1, np.float32)

    def outcomes(
        self, logits: np.ndarray, truth: np.ndarray, original: np.ndarray | None = None
    ) -> Outcomes:
        neighbours, cosines = nearest_neighbours(logits), None
        if original is not None and original.shape == logits.shape:
            cosines = (_unit_rows(logits) * _unit_rows(original)).sum(1, dtype=np.float64)
        return Outcomes(truth, truth[neighbours], logits, neighbours, cosines)

    def figures(
        self,
        answers: Answers,
        outcomes: Outcomes,
        labels: Sequence[str],
        gate: Gate | None = None,
        reference: Outcomes | None = None,
    ) -> Metrics:
        was_right, classes = reference.right if reference else None, []
        if outcomes.is_labelled:
            classes = class_figures(
                outcomes.predicted, outcomes.truth, labels, was_right, outcomes.groups
            )
        return Metrics(images=len(outcomes), classes=classes)


def classes_in(images: Sequence[ImageFile]) -> list[str]:
    return sorted({image.class_name for image in images} - {""})


def nearest_neighbours(embeddings: np.ndarray) -> np.ndarray:
    """For each row, the other row with the highest cosine to it."""
    return np.concatenate([cosines.argmax(1) for _, cosines in _cosines(embeddings)])


def _cosines(embeddings: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some rows at a time, with all rows. No image is near itself."""
    units, step = _unit_rows(embeddings), max(COSINES_AT_ONCE // len(embeddings), 1)
    for start in range(0, len(units), step):
        rows = np.arange(start, min(start + step, len(units)))
        cosines = units[rows] @ units.T
        cosines[rows - start, rows] = -2
        yield rows, cosines


def _unit_rows(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12))


def _unit(rows: Tensor) -> Tensor:
    return rows / rows.square().sum(-1, keepdim=True).clamp(min=1e-24).sqrt()
