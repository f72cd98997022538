"""Which students a search tries, and dropping the hopeless ones on few images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vitedge.calibrate.images import balanced_draw
from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw
from vitedge.models.importers.weights import WeightsUnavailableError
from vitedge.models.model import Model
from vitedge.passes.student import Student
from vitedge.pipeline.build import check_model_and_recipe
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.accuracy.criterion import AccuracyCriterion
from vitedge.recipe_search.accuracy.estimator import MARGIN
from vitedge.support.constraints import Constraints
from vitedge.support.errors import InputError
from vitedge.support.progress import log
from vitedge.support.settings import read_yaml
from vitedge.targets import Target
from vitedge.targets.harness import Harness

AUTO, NONE = "auto", "none"
LIST_FILE = Path(__file__).with_name("students.yaml")
# A listed student is tried only if it takes at most this share of the model's work.
MAX_SHARE = 0.6
SCREENING_IMAGES, SCREENING_IMAGES_PER_CLASS = 400, 10
# The points that a student may yet gain, from more images or from a size that suits it better.
POSSIBLE_GAIN = 1.0


@dataclass(frozen=True)
class Backbone:
    """A student that has been loaded once, and so is known to be there and to suit the target."""

    step: Student
    has_tokens: bool
    gmacs: float


def named_students(given: Sequence[str]) -> list[str]:
    return [name for name in dict.fromkeys(given) if name not in (AUTO, NONE)]


def check_students(given: Sequence[str]) -> None:
    if {AUTO, NONE} <= set(given):
        raise InputError("--student auto cannot go with --student none. Give one or the other.")
    if "" in given:
        raise InputError("--student is empty. Give auto, none, or the name of a model.")


def load_students(
    given: Sequence[str], teacher: Model, target: Target
) -> tuple[list[Backbone], list[str]]:
    """From the least work to the most, and a warning for each that cannot be downloaded."""
    most = MAX_SHARE * teacher.gmacs() if given and NONE not in given else 0
    listed = [each["model"] for each in read_yaml(LIST_FILE) if each["gmacs"] <= most]
    named, found, warnings = named_students(given), dict[str, Backbone](), []
    for name in dict.fromkeys([*named, *listed]):
        try:
            student = Student(model=name).replacement(teacher)
            check_model_and_recipe(student, Recipe(name), target)
            _check_uncut(student)
        except WeightsUnavailableError:
            warnings.append(f"The student {name} was skipped, as it could not be downloaded.")
        except InputError as error:
            if name in named:
                raise InputError(f"--student {name} cannot be used. {error}") from error
            log.info("The student %s was skipped. %s", name, error)
        else:
            sha256 = student.card.source.sha256
            step = Student(model=name, sha256=sha256)
            found.setdefault(sha256, Backbone(step, student.network.has_tokens, student.gmacs()))
    return sorted(found.values(), key=lambda each: each.gmacs), warnings


def _check_uncut(student: Model) -> None:
    if any(block.reduction for block in student.network.structure.blocks):
        raise InputError("Its tokens are already reduced. Name the model before that.")


def is_hopeless(
    student: Student, teacher: Model, criterion: AccuracyCriterion, harness: Harness
) -> bool:
    """Whether it surely misses the budget on a part of the task, which is easier than the whole."""
    images = screening_images(criterion.images)
    if 2 * len(images) > len(criterion.images):
        return False
    part = AccuracyCriterion(teacher, images, Constraints(max_drop=criterion.allowed), harness)
    answers = part.answers(student.replacement(teacher))
    log.info(
        "On %d of the images, %s scores %.1f%% against %.1f%%.",
        *(len(images), student.model, part.top1(answers), part.reference_top1),
    )
    return part.excess(answers, margin=-MARGIN) > POSSIBLE_GAIN


def screening_images(labelled: Sequence[ImageFile]) -> list[ImageFile]:
    """Of many classes only some, as too few images of each would understate a small model."""
    names = list(dict.fromkeys(image.class_name for image in draw(labelled, None)))
    kept = set(names[: SCREENING_IMAGES // SCREENING_IMAGES_PER_CLASS])
    return balanced_draw(
        [image for image in labelled if image.class_name in kept], SCREENING_IMAGES
    )
