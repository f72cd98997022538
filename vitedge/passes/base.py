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

Structure = ViTStructure | WrappedStructure
Ratio = Annotated[float, Field(ge=0, lt=1, strict=True)]
Index = Annotated[int, Field(ge=0, strict=True)]


@dataclass(frozen=True)
class Context:
    scheme_for: Callable[[str], Scheme]
    best_mode: ActivationMode
    calibration: Calibration
    images: CalibrationImages


class Pass(Settings):
    """A technique and its settings, as a recipe holds them."""

    name: ClassVar[str]

    def record(self) -> dict[str, Any]:
        return {self.name: self.model_dump(mode="json", exclude_none=True)}

    @abstractmethod
    def check(self, structure: Structure) -> Structure:
        """Refuse, before any work, a model that cannot take this. Give the shape that results."""

    @abstractmethod
    def apply(self, model: Model, context: Context) -> tuple[Model, Self]:
        """The new model, and settings that repeat it without choosing again. `model` is used up."""


class ViTPass(Pass):
    """A technique that only our own ViT can take."""

    def check(self, structure: Structure) -> Structure:
        if not isinstance(structure, ViTStructure):
            raise InputError(
                f"it needs a plain Vision Transformer, and {structure.architecture} is not one. "
                "Use the recipe `int8`."
            )
        return self.check_vit(structure)

    def apply(self, model: Model, context: Context) -> tuple[Model, Self]:
        assert isinstance(model.network, ViT)
        return model, self.change(model, model.network, context)

    @abstractmethod
    def check_vit(self, structure: ViTStructure) -> ViTStructure: ...

    @abstractmethod
    def change(self, model: Model, network: ViT, context: Context) -> Self:
        """Change the model in place, and give the resolved settings."""
