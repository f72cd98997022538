"""As small as the user's task allows. `recipe_search/strategies/shrink.py` finds out how small."""

from typing import ClassVar

from pydantic import Field

from vitedge.data.roles import balanced_draw
from vitedge.models.model import Model
from vitedge.models.structure import Structure
from vitedge.passes.base import Context, Pass
from vitedge.support.messages import InputError
from vitedge.training.linear_probe import require_labels
from vitedge.training.problem import Problem

JUDGING_IMAGES = 3000


class Shrink(Pass):
    """It resolves into the plain passes that it chose. At most `images` judge each candidate."""

    name: ClassVar[str] = "shrink"
    fits_head: ClassVar[bool] = True
    followed_by: ClassVar[tuple[str, ...]] = ()
    spoil: ClassVar[str] = "change the model that it chose"
    images: int = Field(JUDGING_IMAGES, ge=4, strict=True)

    @property
    def judging_images(self) -> int:
        return self.images

    def check(self, structure: Structure) -> Structure:
        if any(block.reduction for block in structure.blocks):
            raise InputError("the tokens are already reduced. Start from the model before that.")
        return structure

    def check_problem(self, model: Model, problem: Problem) -> None:
        require_labels(balanced_draw(problem.labelled, self.images), model.card, "`shrink`")

    def apply(self, model: Model, context: Context) -> list[Pass]:
        raise AssertionError("`compress` puts the passes that it chooses in its place.")
