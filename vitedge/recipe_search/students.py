"""Which students a search tries."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vitedge.models.importers.weights import WeightsUnavailableError
from vitedge.models.model import Model
from vitedge.passes.student import Student
from vitedge.pipeline.build import check_model_and_recipe
from vitedge.pipeline.recipe import Recipe
from vitedge.support.errors import InputError
from vitedge.support.progress import log
from vitedge.support.settings import read_yaml
from vitedge.targets import Target

AUTO, NONE = "auto", "none"
LIST_FILE = Path(__file__).with_name("students.yaml")
# A listed student is tried only if it takes at most this share of the model's work.
MAX_SHARE = 0.6


@dataclass(frozen=True)
class Backbone:
    """A student that has been loaded once, and so is known to be there and to suit the target."""

    step: Student
    has_tokens: bool
    knows_classes: bool
    gmacs: float


def _named(given: Sequence[str]) -> list[str]:
    return [name for name in dict.fromkeys(given) if name not in (AUTO, NONE)]


def check_students(given: Sequence[str]) -> None:
    if {AUTO, NONE} <= set(given):
        raise InputError("--student auto cannot go with --student none. Give one or the other.")
    if "" in given:
        raise InputError("--student is empty. Give auto, none, or the name of a model.")


def load_students(given: Sequence[str], teacher: Model, target: Target) -> list[Backbone]:
    """From the least work to the most."""
    most = MAX_SHARE * teacher.gmacs() if given and NONE not in given else 0
    listed = [each["model"] for each in read_yaml(LIST_FILE) if each["gmacs"] <= most]
    named, found = _named(given), dict[str, Backbone]()
    for name in dict.fromkeys([*named, *listed]):
        try:
            student, knows_classes = Student(model=name).load(teacher)
            check_model_and_recipe(student, Recipe(name), target)
            _check_uncut(student)
        except WeightsUnavailableError:
            log.warning("The student %s was skipped, as it could not be downloaded.", name)
        except InputError as error:
            if name in named:
                raise InputError(f"--student {name} cannot be used. {error}") from error
            log.info("The student %s was skipped. %s", name, error)
        else:
            sha256 = student.card.source.sha256
            step = Student(model=name, sha256=sha256)
            backbone = Backbone(step, student.network.has_tokens, knows_classes, student.gmacs())
            found.setdefault(sha256, backbone)
    return sorted(found.values(), key=lambda each: each.gmacs)


def _check_uncut(student: Model) -> None:
    if any(block.reduction for block in student.network.structure.blocks):
        raise InputError("Its tokens are already reduced. Name the model before that.")
