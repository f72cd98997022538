"""What every pass declares, and what it is given."""

import logging
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from vitedge.deploy.targets import Target
from vitedge.models.model import Model
from vitedge.models.network import Structure
from vitedge.passes.calibration import Calibration, CalibrationImages
from vitedge.support.messages import log
from vitedge.support.settings import Settings
from vitedge.training.distillation import Teacher
from vitedge.training.problem import Problem

Ratio = Annotated[float, Field(ge=0, lt=1, strict=True)]
Index = Annotated[int, Field(ge=0, strict=True)]


@dataclass(frozen=True)
class Context:
    """`teacher` is the original, unless a pass renewed it. It comes only if a pass asks."""

    problem: Problem
    calibration: Calibration
    images: CalibrationImages
    teacher: Teacher | None

    @property
    def target(self) -> Target:
        return self.problem.target


class Pass(Settings):
    """A technique and its settings. It declares what it reads and where it may stand in a recipe.

    If `followed_by` is set, only those passes may come after it, as any other would `spoil` it.
    """

    name: ClassVar[str]
    needs_teacher: ClassVar[bool] = False
    fits_head: ClassVar[bool] = False
    only_rounds: ClassVar[bool] = False
    # If such a pass leaves the structure as it was, it has done nothing.
    only_reshapes: ClassVar[bool] = False
    comes_first: ClassVar[bool] = False
    followed_by: ClassVar[tuple[str, ...] | None] = None
    spoil: ClassVar[str]

    @property
    def acts_as(self) -> str:
        """Its name, as far as the order of passes goes."""
        return self.name

    @property
    def reads_labels(self) -> bool:
        return self.fits_head

    @property
    def trains(self) -> bool:
        """By gradient descent, which takes too long to repeat for an analysis."""
        return self.needs_teacher

    @property
    def renews_teacher(self) -> bool:
        """Whether later passes learn from the model as this one leaves it."""
        return False

    @property
    def judging_images(self) -> int:
        """If it searches, how many labelled images judge its candidates. Otherwise 0."""
        return 0

    def prerequisite(self) -> "Pass | None":
        """What is put before it, in a recipe with no earlier pass of that name."""
        return None

    def replacement(self, model: Model) -> Model | None:
        """The model that it puts in the place of this one, if it does. Later passes act on that."""
        return None

    def record(self) -> dict[str, Any]:
        return {self.name: self.model_dump(mode="json", exclude_none=True)}

    @abstractmethod
    def check(self, structure: Structure) -> Structure:
        """Refuse, before any work, a model that cannot take this. Give the shape that results."""

    def check_target(self, target: Target) -> None:
        """Refuse, before any work, a target that cannot run the result."""

    def check_problem(self, model: Model, problem: Problem) -> None:
        """Refuse, before any work, labelled images that this cannot do with."""

    @abstractmethod
    def apply(self, model: Model, context: Context) -> list["Pass"]:
        """Change the model in place, and give the passes that repeat it without choosing again."""

    def without(self, key: str, instead: object, reason: str) -> Self:
        """Report a setting that this model cannot take, and give the settings that are used."""
        level = logging.WARNING if key in self.model_fields_set else logging.INFO
        setting = f"{key}: {str(instead).lower()}"
        log.log(level, "`%s` runs with `%s`, as %s.", self.name, setting, reason)
        return self.model_copy(update={key: instead})
