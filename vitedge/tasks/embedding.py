"""A vector for each image, which is compared with others by cosine, as in retrieval."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.data.layouts import Labelling
from vitedge.runtime.decoding import Gate
from vitedge.tasks.figures import UNLABELLED, Metrics, Outcomes, Tallies, class_figures
from vitedge.tasks.metrics import COSINE, RECALL_AT_1
from vitedge.tasks.task import EMBEDDING, TEMPERATURE, Task, random_signs

if TYPE_CHECKING:
    from torch import Generator, Tensor

# The divergence is this many times the cosine distance, so that a layer which costs half a point of
# cosine is as sensitive as one that passes the limit on a classifier's KL divergence.
CONCENTRATION = 2.0
# A near miss is one by less than this share of the usual gap from a nearest to a median cosine.
NEAR_MISS = 0.03
COSINES_AT_ONCE = 4_000_000
MAX_SHARE_ALONE = 0.05
MIN_SHRINKAGE = 1.0


class Embedding(Task):
    """Each image is looked up among the others that are given with it.

    `truth` numbers the classes of the images, which the model need not know. Only a head is fitted
    to other embeddings instead, which `loss` and `regression_targets` take as their `truth`.
    """

    name, decoder, output = EMBEDDING, "vector", "embedding"
    title, answer = "encoder", "embedding"
    metrics = RECALL_AT_1, COSINE
    labelling = Labelling(is_optional=True)

    def truth(
        self, images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
    ) -> list[int]:
        numbers = {name: at for at, name in enumerate(classes_in(images))}
        return [numbers.get(image.class_name, UNLABELLED) for image in images]

    def targets(
        self, images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
    ) -> dict[ImageFile, Any]:
        return {}

    def labels_for(self, images: Sequence[ImageFile], labels: list[str]) -> list[str]:
        return classes_in(images)

    def head_labels(self, names: list[str]) -> list[str]:
        return []

    def reading(self, width: int, model: str) -> Task:
        return self

    def in_words(self, named: Sequence[str], labels: int, what: str = "") -> str:
        return ", to be compared by cosine"

    def head_without_targets(self, features: Tensor, truth: Tensor) -> tuple[str, Tensor, Tensor]:
        """It shrinks whatever varies within a class: WCCN (Hatch et al., 2006)."""
        from torch.linalg import eigh

        features = features.double()
        sums = features.new_zeros(int(truth.max()) + 1, features.shape[1])
        apart = features - (sums.index_add(0, truth, features) / truth.bincount()[:, None])[truth]
        levels, axes = eigh(apart.T @ apart / len(apart))
        # The fewer images there are for each feature, the nearer it stays to no change.
        floor = levels.mean() * max(features.shape[1] / len(truth), MIN_SHRINKAGE) + 1e-12
        weight = axes * (floor / (levels.clamp(min=0) + floor)).sqrt() @ axes.T
        return "whiten", weight.float(), (-weight @ features.mean(0)).float()

    def chances(self, outputs: np.ndarray, are_chances: bool = False) -> np.ndarray:
        return _unit_rows(outputs)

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
        tallies: Tallies,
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

    def sureness(self, tallies: Tallies, outcomes: Outcomes, image: int) -> float:
        """Its cosine to its neighbour."""
        assert outcomes.neighbours is not None
        own, nearest = _unit_rows(outcomes.scores[[image, outcomes.neighbours[image]]])
        return float(own @ nearest)

    def weakness(self, name: str, measured: Metrics) -> str | None:
        alone = sum(each.images == 1 for each in measured.classes)
        if len(measured.classes) == 1:
            return "All test images are of one class, so recall@1 is 100% whatever the model does."
        if alone > MAX_SHARE_ALONE * measured.images:
            return (
                f"{alone} of the {measured.images} test images are the only one of their class, "
                "and so have no right neighbour. That lowers recall@1. Give more images of each "
                "class."
            )
        return None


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
