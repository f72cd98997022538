"""Another, smaller pretrained model in the place of the user's, taught to do the same task."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from vitedge.calibrate.images import CalibrationImages
from vitedge.data.folders import ImageFile
from vitedge.models.card import Card
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.models.structure import Structure
from vitedge.passes.base import Context, Pass
from vitedge.passes.distill import Distill
from vitedge.passes.resize import Resize, Side
from vitedge.support.cache import cached
from vitedge.support.errors import InputError
from vitedge.support.progress import log
from vitedge.training.class_weights import check_class_weights
from vitedge.training.features import logits_of
from vitedge.training.linear_probe import fit_head, last_class_weights
from vitedge.training.settings import ClassWeights
from vitedge.training.task import Task
from vitedge.training.teacher import Teacher

MAX_UNLABELLED = 2000


class Student(Pass):
    """One that lacks the classes gets a head in closed form, from labels and pseudo-labels.

    Those are the teacher's answers on at most `unlabelled` calibration images (Lee, 2013).
    Only the first `images` of those may teach it, by label or not. `sha256` is that of its
    weights, so that a replay cannot get others under the same name.
    """

    name: ClassVar[str] = "student"
    fits_head: ClassVar[bool] = True
    comes_first: ClassVar[bool] = True
    model: str = Field(min_length=1)
    sha256: str | None = None
    size: Side | tuple[Side, Side] | None = None
    images: int | None = Field(None, ge=0, strict=True)
    unlabelled: int = Field(MAX_UNLABELLED, ge=0, strict=True)
    class_weights: ClassWeights | None = None
    distill: Distill | None = None
    becomes_teacher: bool | None = None

    @property
    def trains(self) -> bool:
        return self.distill is not None

    @property
    def renews_teacher(self) -> bool:
        return bool(self.becomes_teacher)

    def replacement(self, model: Model) -> Model:
        """With the classes of `model`, and its region. A new head is yet to be fitted."""
        return self.load(model)[0]

    def check(self, structure: Structure) -> Structure:
        return structure

    def check_task(self, model: Model, task: Task) -> None:
        model.card.truth(task.labelled)  # refuses unknown classes
        check_class_weights(self.class_weights, model.card.labels)
        if self.distill and self.distill.labels:
            raise InputError(
                "The `distill` inside `student` reads no labels. For those, add a `distill` pass."
            )

    def apply(self, model: Model, context: Context) -> list[Pass]:
        student, knows_classes = self.load(model)
        card, (labelled, unlabelled) = student.card, self.teaching_images(context)
        if card.is_embedding and self.images is not None:  # the other labelled images judge it
            allowed = {image.digest for image in context.images.order[: self.images]}
            labelled = [image for image in labelled if image.digest in allowed]
        card.fitted_on = sorted({*card.fitted_on, *model.card.fitted_on})
        card.marks = card.marks | model.card.marks
        weights = self.class_weights or last_class_weights(model.card)
        if not knows_classes:
            card.pseudo_labels = pseudo_labels(model, unlabelled, labelled)
            self._announce(card, labelled)
            fit_head(student, labelled, weights)
        if self.distill:
            self.distill.apply(student, _distilling(context, model, unlabelled))
            if (labelled or card.is_embedding) and not knows_classes:
                fit_head(student, labelled, weights)
        model.network, model.card = student.network, card
        found = {"sha256": card.source.sha256, "class_weights": weights}
        used = unlabelled if self.distill or not knows_classes else []
        return [self.model_copy(update=found | {"unlabelled": len(used)})]

    def teaching_images(self, context: Context) -> tuple[list[ImageFile], list[ImageFile]]:
        """The labelled, and the unlabelled."""
        order, labelled = context.images.order, context.task.labelled
        allowed, known = order[: self.images], {image.digest for image in labelled}
        barred = {image.digest for image in order[len(allowed) :]}
        unlabelled = [image for image in allowed if image.digest not in known][: self.unlabelled]
        return [image for image in labelled if image.digest not in barred], unlabelled

    def _announce(self, card: Card, labelled: Sequence[ImageFile]) -> None:
        if not (labelled or card.pseudo_labels):
            raise InputError("A student needs images to learn from. Give --calibration DIR.")
        log.info(
            "Teaching %s from %d labels, and from the teacher's answers on %d images.",
            *(self.model, 0 if card.is_embedding else len(labelled), len(card.pseudo_labels)),
        )
        if unseen := classes_not_shown(card, labelled):
            raise InputError(
                f"No image shows the student '{unseen[0]}' ({len(unseen)} such classes), so it "
                "could never answer that. Give images of every class."
            )

    def load(self, original: Model) -> tuple[Model, bool]:
        """The student, and whether its own head already has the teacher's classes."""
        student, teacher = load_model(self.model), original.card
        card = student.card
        if self.sha256 not in (None, card.source.sha256):
            raise InputError(
                f"{self.model} no longer has the weights that this recipe was made with. Remove "
                "`sha256` to use them all the same."
            )
        if card.source.sha256 == teacher.source.sha256:
            raise InputError(f"{self.model} has the model's own weights. Name another student.")
        if student.scheme:
            raise InputError(f"{self.model} is already quantized. Name the model before that.")
        if not (knows_classes := card.has_classes_of(teacher) and not teacher.is_embedding):
            student.reset_head(teacher.labels, teacher.output_kind, original.width)
        card.labels, card.synsets = teacher.labels, teacher.synsets
        if self.size is not None:
            student.resize(Resize(size=self.size).image_size(student.network.structure))
        (card.take_region if knows_classes else card.frame_like)(teacher)
        return student, knows_classes


def classes_not_shown(card: Card, labelled: Sequence[ImageFile]) -> list[str]:
    if card.is_embedding:
        return []
    truth = np.array([*card.truth(labelled), *card.pseudo_labels.values()])
    shown = set((np.flatnonzero(truth.any(0)) if truth.ndim > 1 else truth).tolist())
    return [label for index, label in enumerate(card.labels) if index not in shown]


def _distilling(context: Context, teacher: Model, images: Sequence[ImageFile]) -> Context:
    """Labelled images stay out of it, so that their held-out answers still say what it can do."""
    if not images:
        raise InputError("To be distilled, a student needs unlabelled images in --calibration DIR.")
    workspace = context.task.workspace and context.task.workspace.within(Student.name)
    drawn, task = CalibrationImages(images, context.calibration), Task(workspace=workspace)
    return replace(context, images=drawn, task=task, teacher=Teacher(teacher))


def pseudo_labels(
    teacher: Model, images: Sequence[ImageFile], labelled: Sequence[ImageFile]
) -> dict[ImageFile, Any]:
    """No label says what an embedding should be, so there the `labelled` images get one too."""
    card = teacher.card
    if not (images := [*labelled, *images] if card.is_embedding else images):
        return {}
    inputs = teacher.identity(), [image.digest for image in images]
    answers = cached(
        "answers",
        inputs,
        list[Any],
        lambda: card.output.decode(logits_of(teacher, images)).tolist(),
    )
    if card.is_embedding:
        return dict(zip(images, np.array(answers, np.float32), strict=True))
    # Named as the labelled images are, so that a near copy of one is held out together with it.
    in_words = partial(card.output.describe, labels=card.labels)
    own = zip(map(in_words, card.truth(labelled)), labelled, strict=True)
    names = {words: image.class_name for words, image in own}
    return {
        replace(image, class_name=names.get(in_words(answer), in_words(answer))): answer
        for image, answer in zip(images, answers, strict=True)
    }
