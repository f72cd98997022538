"""`teach`, the one way in which a model learns a task, by the lesson that suits its labels."""

from collections.abc import Sequence
from typing import Any

from vitedge.data.folders import ImageFile
from vitedge.models.card import Card
from vitedge.models.model import Model
from vitedge.support.messages import InputError, log
from vitedge.tasks.task import SEGMENTATION
from vitedge.training.distributed import best_device
from vitedge.training.lesson import Lesson
from vitedge.training.pixels import PixelLesson
from vitedge.training.problem import Problem
from vitedge.training.settings import Effort

HEAD_ONLY = Effort(blocks=0)
LESSONS: dict[str, type[Lesson]] = {SEGMENTATION: PixelLesson}


def lesson_for(model: Model) -> Lesson:
    return LESSONS.get(model.card.output_kind, Lesson)(model)


def teach(
    model: Model, problem: Problem, effort: Effort, name: str = "teach", stops_early: bool = False
) -> dict[str, Any]:
    """From the labelled images, and from any `model.teacher_answers`. Give what was found.

    A model that has been taught goes on from where it is. If it `stops_early`, the validation
    images tell when, or else a share of the labelled ones.
    """
    return lesson_for(model).teach(problem, effort, name, stops_early)


def learn_from(
    teacher: Model,
    model: Model,
    labelled: Sequence[ImageFile],
    asked: Sequence[ImageFile],
) -> list[ImageFile]:
    """Have the `teacher` answer the images that are `asked`. Give those to teach as labelled."""
    if not (labelled or asked):
        raise InputError("A student needs images to learn from. Give --calibration DIR.")
    return lesson_for(model).learn_from(teacher, labelled, asked)


def require_labels(images: Sequence[ImageFile], model: Model, what: str) -> None:
    """Refuse images from which a head for this model's classes cannot be fitted and validated."""
    if not images:
        raise InputError(
            f"{what} needs labelled training images. Give --data a train/ folder, or "
            "drop --calibration, so that --data is split."
        )
    if few := lesson_for(model).small_classes(images):
        raise InputError(
            f"{what} needs two different training images or parts of each of the model's classes, "
            f"and '{few[0]}' has too few ({len(few)} such classes). Add images, or give the model "
            "just your classes with `vitedge finetune`."
        )


def warn_of_small_classes(images: Sequence[ImageFile], model: Model) -> None:
    for label in lesson_for(model).small_classes(images)[:1]:
        log.warning(
            "The class '%s' has too few different training images or parts to hold any out, so "
            "nothing checked how well it is learned. Add more.",
            label,
        )


def finetune(model: Model, problem: Problem, effort: Effort, name: str = "finetune") -> None:
    """`teach` outside a recipe, so that the card has to record it."""
    effort = effort.by_default(model.card.task.training)
    if effort.blocks == 0:
        log.info("Fitting the head on %d images.", len(problem.labelled))
    found = teach(model, problem, effort, name, stops_early=True)
    if method := found.pop("method", None):
        model.card.steps.append({method: found})
    elif effort.blocks == 0:
        model.card.steps.append({"probe": found | {"class_weights": effort.class_weights}})
    else:
        settings = effort.model_dump(mode="json", exclude_none=True)
        model.card.steps.append({"finetune": found | settings})


def default_mode() -> str:
    """On a CPU a probe takes minutes, and training all of a ViT takes hours."""
    return "full" if best_device().type == "cuda" else "probe"


def effort_used(card: Card) -> Effort | None:
    """That of the model's last fine-tuning, if it had one."""
    for step in reversed(card.steps):
        if record := step.get("finetune") or step.get("teach"):
            return Effort(
                **{
                    key: record[key]
                    for key in record.keys() & Effort.model_fields.keys() - {"temperature"}
                }
            )
    return None
