"""What a candidate loses, told with no labels, by how it departs from a model of known loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Artifact
from vitedge.models.model import Model
from vitedge.outputs.kind import OutputKind
from vitedge.recipe_search.accuracy.estimator import (
    AccuracyEstimator,
    Estimate,
    file_logits,
    upper_bound,
)
from vitedge.recipe_search.accuracy.trials import trial_logits
from vitedge.targets.harness import Harness

# So that a few images on which nothing changed do not pass for proof.
UNSEEN_LOSS = 0.5
SCREENING_IMAGES = 150


@dataclass(frozen=True)
class JudgedStudent:
    """Its answers, and what it loses against the original by labels or by independent judges."""

    answers: Tensor
    loss: Estimate


class TeacherEstimator(AccuracyEstimator):
    """The original's own probabilities say what each changed answer costs.

    That is far too much for an unrelated model, which is often right where it differs. So a
    candidate may be measured from one of the `students` instead, and then has that one's loss too.
    """

    def __init__(
        self, original: Model, images: Sequence[ImageFile], allowed: float, harness: Harness
    ) -> None:
        self.images, self.allowed = images, allowed
        self._original, self._harness, self._students = original, harness, list[JudgedStudent]()
        self._answered: dict[str, Tensor] = {}

    def add_student(self, student: JudgedStudent) -> None:
        self._students.append(student)
        self.key = [each.loss for each in self._students]

    def answers(self, model: Model) -> Tensor:
        """Each model answers once, though it may be judged, swept and tried in a cascade."""
        if (key := model.identity()) not in self._answered:
            self._answered[key] = trial_logits([model], self.images, "Judging a candidate")[0]
        return self._answered[key]

    def file_answers(self, model: Model, artifact: Artifact) -> Tensor:
        return file_logits(artifact, self.images, self._harness)

    def estimate(self, answers: Tensor) -> Estimate:
        output = self._original.card.output
        found = [direct := estimate_by_teacher(output, self.reference, answers)]
        for student in self._students:
            added = estimate_by_teacher(output, student.answers, answers)
            # A gain is never spent, as it may only be that the student was trained on these images.
            drop, bound = max(student.loss.drop, 0), max(student.loss.bound, 0)
            found.append(replace(direct, drop=drop + added.drop, bound=bound + added.bound))
        return min(found, key=lambda each: each.bound)

    def excess(self, logits: Tensor, margins: float = 1) -> float:
        found = self.estimate(logits)
        return found.drop + (found.bound - found.drop) * margins - self.allowed

    @property
    def screening(self) -> Self:
        if len(self.images) < 2 * SCREENING_IMAGES:
            return self
        few = slice(SCREENING_IMAGES)
        part = type(self)(self._original, self.images[few], self.allowed, self._harness)
        part.reference = self.reference[few]
        for student in self._students:
            part.add_student(replace(student, answers=student.answers[few]))
        return part

    @cached_property
    def reference(self) -> Tensor:
        return trial_logits([self._original], self.images, "Reading the original's answers")[0]


def estimate_by_teacher(output: OutputKind, teacher: Tensor, logits: Tensor) -> Estimate:
    lost = output.expected_losses(teacher.numpy(), logits.numpy())
    return estimate_from_losses(output, lost, teacher, logits)


def estimate_from_losses(
    output: OutputKind, lost: np.ndarray, teacher: Tensor, logits: Tensor
) -> Estimate:
    """`lost` is the share of a right answer that each image loses."""
    bound = upper_bound(np.append(lost, UNSEEN_LOSS))
    agreement = output.percent_right(logits, output.decode(teacher))
    return Estimate(100 * float(lost.mean()), 100 * bound, agreement)
