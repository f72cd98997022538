"""Another input resolution, and so another number of patches."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator
from torch import nn

from vitedge.errors import InputError
from vitedge.models.model import Model
from vitedge.models.structure import ViTStructure
from vitedge.models.vit import ViT, resize_positions
from vitedge.passes.base import Context, ViTPass

MAX_SIDE = 2048
Side = Annotated[int, Field(ge=1, le=MAX_SIDE, strict=True)]


class Resize(ViTPass):
    """`scale` is a share of each side. `size` is in pixels: one side, or [height, width]."""

    name: ClassVar[str] = "resize"
    scale: float | None = Field(None, gt=0, le=1, strict=True)
    size: Side | tuple[Side, Side] | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.scale is None) == (self.size is None):
            raise ValueError("give either `scale`, such as 0.75, or `size`, such as 160")
        return self

    def check_vit(self, structure: ViTStructure) -> ViTStructure:
        if any(block.reduction for block in structure.blocks):
            raise InputError("the tokens are already reduced. Put `resize` before `reduce_tokens`.")
        patch = structure.patch_size
        for side in self._image_size(structure):
            if side % patch:
                raise InputError(
                    f"{side} px is not a multiple of the model's {patch} px patch. "
                    f"Use {max(1, round(side / patch)) * patch}."
                )
        return structure.model_copy(update={"image_size": self._image_size(structure)})

    def change(self, model: Model, network: ViT, context: Context) -> Self:
        old = network.structure
        network.image_size = self._image_size(old)
        positions = resize_positions(network.positions.data, old.grid, network.structure.grid)
        network.positions = nn.Parameter(positions, requires_grad=False)
        model.card.preprocessing = model.card.preprocessing.at_size(*network.image_size)
        return self.model_copy(update={"scale": None, "size": network.image_size})

    def _image_size(self, structure: ViTStructure) -> tuple[int, int]:
        if self.size is not None:
            return (self.size, self.size) if isinstance(self.size, int) else self.size
        rows, columns = (max(1, round(side * (self.scale or 1))) for side in structure.grid)
        return rows * structure.patch_size, columns * structure.patch_size
