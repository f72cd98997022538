"""What every pass is, and what it is given."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from vitedge.calibrate.images import Calibration, CalibrationImages
from vitedge.errors import InputError
from vitedge.models.model import Model
from vitedge.models.structure import ViTStructure
from vitedge.models.vit import ViT
from vitedge.models.wrapped import WrappedStructure
from vitedge.quant.linear import ActivationMode
from vitedge.quant.scheme import Scheme
from vitedge.settings import Settings
from vitedge.training.task import Task
from vitedge.training.teacher import Teacher

Structure = ViTStructure | WrappedStructure
Ratio = Annotated[float, Field(ge=0, lt=1, strict=True)]
Index = Annotated[int, Field(ge=0, strict=True)]


@dataclass(frozen=True)
class Context:
    """`teacher` is the model before the first pass, if any pass needs it."""

    scheme_for: Callable[[str], Scheme]
    best_mode: ActivationMode
    calibration: Calibration
    images: CalibrationImages
    precisions: tuple[str, ...]
    task: Task
    teacher: Teacher | None


class Pass(Settings):
    """A technique and its settings, as a recipe holds them."""

    name: ClassVar[str]
    needs_teacher: ClassVar[bool] = False

    def record(self) -> dict[str, Any]:
        return {self.name: self.model_dump(mode="json", exclude_none=True)}

    @abstractmethod
    def check(self, structure: Structure) -> Structure:
        """Refuse, before any work, a model that cannot take this. Give the shape that results."""

    def check_task(self, model: Model, task: Task) -> None:
        """Refuse, before any work, labelled images that this cannot do with."""

    @abstractmethod
    def apply(self, model: Model, context: Context) -> list["Pass"]:
        """Change the model in place, and give the passes that repeat it without choosing again."""


class ViTPass(Pass):
    """A technique that only our own ViT can take."""

    def check(self, structure: Structure) -> Structure:
        if not isinstance(structure, ViTStructure):
            raise InputError(
                f"it needs a plain Vision Transformer, and {structure.architecture} is not one. "
                "Use the recipe `int8`."
            )
        return self.check_vit(structure)

    def apply(self, model: Model, context: Context) -> list[Pass]:
        assert isinstance(model.network, ViT)
        return [self.change(model, model.network, context)]

    @abstractmethod
    def check_vit(self, structure: ViTStructure) -> ViTStructure: ...

    @abstractmethod
    def change(self, model: Model, network: ViT, context: Context) -> Self:
        """Change the model in place, and give the resolved settings."""
