"""What a candidate loses, told with no labels, by how it departs from a model of known loss.

What a student loses is told by labels, or else by judges. A judge has to know the classes from
labels of its own. One that learned them from the original would lack the same examples as the
student does, and vouch for its mistakes.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.deploy.artifact import Artifact
from vitedge.deploy.harness import Harness
from vitedge.models.importers.weights import WeightsUnavailableError
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.recipe_search.estimator import (
    MARGIN,
    UNSEEN_LOSS,
    AccuracyEstimator,
    Estimate,
    drop_and_error,
    file_logits,
    trial_logits,
    upper_bound,
)
from vitedge.runtime.manifest import content_key
from vitedge.tasks.classes import Classes
from vitedge.tasks.metrics import TOP_1, Metric
from vitedge.tasks.task import Task

SCREENING_IMAGES = 150
# For ImageNet's classes, in order of preference. The first two are of no listed student's family.
JUDGES = (
    "convnext_tiny.fb_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
    "deit_small_patch16_224.fb_in1k",
    "microsoft/resnet-50",
)
JUDGE_COUNT = 2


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
        by_labels = not original.card.labels and all(image.class_name for image in images)
        self._truth = torch.tensor(original.card.truth(images)) if by_labels else None
        self._original, self._harness, self._students = original, harness, list[JudgedStudent]()
        self._answered: dict[str, Tensor] = {}

    def add_student(self, student: JudgedStudent) -> None:
        self._students.append(student)
        self.key = [each.loss for each in self._students]

    def answers(self, model: Model) -> Tensor:
        """Each model answers once, though it may be judged, swept and tried as a stage."""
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
        output, truth = self._original.card.task, self._truth
        # No labels can be drawn for an embedding, so its neighbours then stand in for any metric.
        lacks_labels = (
            not self._original.card.labels and truth is None and self._metric.needs_labels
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


def estimate_by_teacher(output: Task, teacher: Tensor, logits: Tensor) -> Estimate:
    lost = output.expected_losses(teacher.numpy(), logits.numpy())
    return estimate_from_losses(output, lost, teacher, logits)


def estimate_from_losses(
    output: Task, lost: np.ndarray, teacher: Tensor, logits: Tensor
) -> Estimate:
    """`lost` is the share of a right answer that each image loses."""
    bound = upper_bound(np.append(lost, UNSEEN_LOSS))
    agreement = 100 * float(output.agreement(logits, teacher).mean())
    return Estimate(100 * float(lost.mean()), 100 * bound, agreement)


def estimate_by_metric(
    metric: Metric,
    output: Task,
    teacher: Tensor,
    logits: Tensor,
    truth: Tensor | None = None,
    judge: Tensor | None = None,
) -> Estimate:
    drop, error = drop_and_error(metric, output, teacher, logits, truth, judge)
    return Estimate(
        drop, drop + MARGIN * error, 100 * float(output.agreement(logits, teacher).mean())
    )


def load_judges(original: Model, student: Model) -> list[Model]:
    """None, unless enough can be had that know the classes."""
    parties, judges = {original.card.source.sha256, student.card.source.sha256}, []
    for name in JUDGES if original.card.synsets else ():
        with suppress(WeightsUnavailableError):
            card = (judge := load_model(name)).card
            if not card.has_classes_of(original.card):
                break
            card.take_region(original.card)
            judges += [] if card.source.sha256 in parties else [judge]
        if len(judges) == JUDGE_COUNT:
            return judges
    return []


def loss_by_judges(
    output: Task,
    judges: Sequence[Tensor],
    original: Tensor,
    student: Tensor,
    metric: Metric = TOP_1,
) -> Estimate:
    """All are logits. The mean of the judges' probabilities stands in for the labels."""
    if not metric.counts_right:
        mean = torch.stack([judge.log_softmax(1) for judge in judges]).logsumexp(0)
        return estimate_by_metric(metric, output, original, student, judge=mean)
    lost = [
        Classes().chance_right(judge, original) - Classes().chance_right(judge, student)
        for judge in judges
    ]
    return estimate_from_losses(output, torch.stack(lost).mean(0).numpy(), original, student)


def loss_by_labels(
    output: Task, truth: Tensor, original: Tensor, student: Tensor, metric: Metric = TOP_1
) -> Estimate:
    if not metric.counts_right:
        return estimate_by_metric(metric, output, original, student, truth)
    theirs, ours = (output.is_right(each, truth).float() for each in (original, student))
    return estimate_from_losses(output, (theirs - ours).numpy(), original, student)
