"""Another, smaller pretrained model in the place of the user's, taught to do the same task."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from vitedge.data.folders import ImageFile
from vitedge.models.card import Card
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.models.structure import Structure
from vitedge.passes.base import Context, Pass
from vitedge.support.cache import cached
from vitedge.support.errors import InputError
from vitedge.support.progress import log
from vitedge.training.class_weights import check_class_weights
from vitedge.training.features import logits_of
from vitedge.training.linear_probe import fit_head, last_class_weights
from vitedge.training.settings import ClassWeights
from vitedge.training.task import Task
from vitedge.training.threshold import check_new_gate

MAX_UNLABELLED = 2000


class Student(Pass):
    """One that lacks the classes gets a head in closed form, from labels and pseudo-labels.

    Those are the teacher's answers on at most `unlabelled` calibration images (Lee, 2013).
    `sha256` is that of its weights, so that a replay cannot get others under the same name.
    """

    name: ClassVar[str] = "student"
    fits_head: ClassVar[bool] = True
    comes_first: ClassVar[bool] = True
    model: str = Field(min_length=1)
    sha256: str | None = None
    unlabelled: int = Field(MAX_UNLABELLED, ge=0, strict=True)
    class_weights: ClassWeights | None = None

    def replacement(self, model: Model) -> Model:
        """With the classes and the framing of `model`. A new head is yet to be fitted."""
        return self._load(model.card)[0]

    def check(self, structure: Structure) -> Structure:
        return structure

    def check_task(self, model: Model, task: Task) -> None:
        model.card.truth(task.labelled)  # refuses unknown classes
        check_class_weights(self.class_weights, model.card.labels)
        check_new_gate(model.card, task.constraints, "A student")

    def apply(self, model: Model, context: Context) -> list[Pass]:
        student, knows_classes = self._load(model.card)
        card, labelled = student.card, context.task.labelled
        card.fitted_on = sorted({*card.fitted_on, *model.card.fitted_on})
        weights = self.class_weights or last_class_weights(model.card)
        if not knows_classes:
            known = {image.digest for image in labelled}
            others = [image for image in context.images.order if image.digest not in known]
            card.pseudo_labels = _pseudo_labels(model, others[: self.unlabelled], labelled)
            if not (labelled or card.pseudo_labels):
                raise InputError("A student needs images to learn from. Give --calibration DIR.")
            log.info(
                "Teaching %s from %d labels, and from the teacher's answers on %d images.",
                *(self.model, len(labelled), len(card.pseudo_labels)),
            )
            fit_head(student, labelled, weights)
        model.network, model.card = student.network, card
        found = {"sha256": card.source.sha256, "unlabelled": len(card.pseudo_labels)}
        return [self.model_copy(update=found | {"class_weights": weights})]

    def _load(self, teacher: Card) -> tuple[Model, bool]:
        """The student, and whether its own head already has the teacher's classes."""
        student = load_model(self.model)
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
        if not (knows_classes := card.has_classes_of(teacher)):
            student.reset_head(teacher.labels)
        card.labels, card.synsets, card.gate = teacher.labels, teacher.synsets, None
        card.frame_like(teacher)
        return student, knows_classes


def _pseudo_labels(
    teacher: Model, images: Sequence[ImageFile], labelled: Sequence[ImageFile]
) -> dict[ImageFile, int]:
    if not images:
        return {}
    card = teacher.card
    inputs = teacher.identity(), [image.digest for image in images]
    answers = cached(
        "answers",
        inputs,
        list[int],
        lambda: card.output.decode(logits_of(teacher, images)).tolist(),
    )
    # Named as the labelled images are, so that a near copy of one is held out together with it.
    names = dict(zip(card.truth(labelled), (image.class_name for image in labelled), strict=True))
    return {
        replace(image, class_name=names.get(answer, card.labels[answer])): answer
        for image, answer in zip(images, answers, strict=True)
    }
