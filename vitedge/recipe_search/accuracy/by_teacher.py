"""What a candidate loses, told with no labels, by how it departs from a model of known loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Artifact
from vitedge.models.model import Model
from vitedge.outputs.kind import OutputKind
from vitedge.outputs.metrics import TOP_1, Metric
from vitedge.recipe_search.accuracy.by_metric import UNSEEN_LOSS, drop_and_error
from vitedge.recipe_search.accuracy.estimator import (
    MARGIN,
    AccuracyEstimator,
    Estimate,
    file_logits,
    upper_bound,
)
from vitedge.recipe_search.accuracy.trials import trial_logits
from vitedge.runtime.hashing import content_key
from vitedge.targets.harness import Harness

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
    An embedding has no probabilities, so it is judged by the images' labels if they have any.
    """

    def __init__(
        self,
        original: Model,
        images: Sequence[ImageFile],
        allowed: float,
        harness: Harness,
        metric: Metric = TOP_1,
    ) -> None:
        self.images, self.allowed, self._metric = images, allowed, metric
        by_labels = original.card.is_embedding and all(image.class_name for image in images)
        self._truth = torch.tensor(original.card.truth(images)) if by_labels else None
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
        found = [direct := self._against(self.reference, answers)]
        for student in self._students:
            added = self._against(student.answers, answers)
            # A gain is never spent, as it may only be that the student was trained on these images.
            drop, bound = max(student.loss.drop, 0), max(student.loss.bound, 0)
            found.append(replace(direct, drop=drop + added.drop, bound=bound + added.bound))
        return min(found, key=lambda each: each.bound)

    def _against(self, teacher: Tensor, logits: Tensor) -> Estimate:
        output, truth = self._original.card.output, self._truth
        # No labels can be drawn for an embedding, so its neighbours then stand in for any metric.
        lacks_labels = (
            self._original.card.is_embedding and truth is None and self._metric.needs_labels
        )
        if not (self._metric.counts_right or lacks_labels):
            return estimate_by_metric(self._metric, output, teacher, logits, truth)
        if truth is None:
            return estimate_by_teacher(output, teacher, logits)
        lost = output.soft_errors(logits, truth) - output.soft_errors(teacher, truth)
        return estimate_from_losses(output, lost.numpy(), teacher, logits)

    def excess(self, logits: Tensor, margins: float = 1) -> float:
        found = self.estimate(logits)
        return found.drop + (found.bound - found.drop) * margins - self.allowed

    @property
    def screening(self) -> Self:
        if len(self.images) < 2 * SCREENING_IMAGES:
            return self
        few = list(range(len(self.images)))
        # Whole classes, so that each image has right neighbours, unless that leaves too few.
        if self._truth is not None and len(self._truth.unique()) > SCREENING_IMAGES // 5:
            few.sort(key=lambda at: content_key(self.images[at].class_name))
        few = few[:SCREENING_IMAGES]
        images = [self.images[at] for at in few]
        part = type(self)(self._original, images, self.allowed, self._harness, self._metric)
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
    agreement = 100 * float(output.agreement(logits, teacher).mean())
    return Estimate(100 * float(lost.mean()), 100 * bound, agreement)


def estimate_by_metric(
    metric: Metric,
    output: OutputKind,
    teacher: Tensor,
    logits: Tensor,
    truth: Tensor | None = None,
    judge: Tensor | None = None,
) -> Estimate:
    drop, error = drop_and_error(metric, output, teacher, logits, truth, judge)
    return Estimate(
        drop, drop + MARGIN * error, 100 * float(output.agreement(logits, teacher).mean())
    )
