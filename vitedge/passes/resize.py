"""Another input resolution."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from vitedge.models.framing import MAX_SIDE
from vitedge.models.model import Model
from vitedge.models.structure import Structure
from vitedge.passes.base import Context, Pass
from vitedge.support.errors import InputError

Side = Annotated[int, Field(ge=1, le=MAX_SIDE, strict=True)]


class Resize(Pass):
    """`scale` is a share of each side. `size` is in pixels: one side, or [height, width]."""

    name: ClassVar[str] = "resize"
    only_reshapes: ClassVar[bool] = True
    scale: float | None = Field(None, gt=0, le=1, strict=True)
    size: Side | tuple[Side, Side] | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.scale is None) == (self.size is None):
            raise ValueError("give either `scale`, such as 0.75, or `size`, such as 160")
        return self

    def check(self, structure: Structure) -> Structure:
        if any(block.reduction for block in structure.blocks):
            raise InputError("the tokens are already reduced. Put `resize` before `reduce_tokens`.")
        return structure.model_copy(update={"image_size": self.image_size(structure)})

    def apply(self, model: Model, context: Context) -> list[Pass]:
        size = self.image_size(model.network.structure)
        model.resize(size)
        return [self.model_copy(update={"scale": None, "size": size})]

    def image_size(self, structure: Structure) -> tuple[int, int]:
        if self.size is not None:
            return (self.size, self.size) if isinstance(self.size, int) else self.size
        step = structure.stride
        shares = (side // step * (self.scale or 1) for side in structure.image_size)
        height, width = (step * max(1, round(share)) for share in shares)
        return height, width
