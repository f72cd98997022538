"""Less work from the same weights: a smaller input or bank, or fewer blocks or tokens."""

from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, StrictInt, field_validator, model_validator
from torch import nn

from vitedge.deploy.bank import MAX_CENTRES
from vitedge.models.framing import MAX_SIDE
from vitedge.models.model import Model
from vitedge.models.network import ReductionMethod, Structure, TokenReduction, ViTStructure
from vitedge.passes.base import Context, Index, Pass, Ratio
from vitedge.support.messages import InputError
from vitedge.tasks.task import ANOMALY
from vitedge.training.problem import Problem

Side = Annotated[int, Field(ge=1, le=MAX_SIDE, strict=True)]
TRIAL_IMAGES = 16
# Choosing tokens takes about as long as this share of them takes in one block.
SMALLEST_CUT = 0.03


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


class DropBlocks(Pass):
    """`ratio` drops that share, those missed least. `remove` names blocks, from 0."""

    name: ClassVar[str] = "drop_blocks"
    only_reshapes: ClassVar[bool] = True
    ratio: Ratio | None = None
    remove: list[Index] | None = None

    @model_validator(mode="after")
    def _says_which(self) -> Self:
        if self.ratio is None and self.remove is None:
            raise ValueError("give `ratio`, such as 0.25, or `remove`, such as [10, 11]")
        return self

    def check(self, structure: Structure) -> ViTStructure:
        structure = structure.as_vit()
        depth = len(structure.blocks)
        if any(block.reduction for block in structure.blocks):
            raise InputError(
                "the tokens are already reduced. Put `drop_blocks` before `reduce_tokens`."
            )
        gone = set(range(self._count(depth)) if self.remove is None else self.remove)
        if max(gone, default=0) >= depth:
            raise InputError(f"there is no block {max(gone)}. Name blocks from 0 to {depth - 1}.")
        if len(gone) == depth:
            raise InputError(f"that would drop all {depth} blocks. Drop fewer.")
        return structure.with_blocks(x for at, x in enumerate(structure.blocks) if at not in gone)

    def apply(self, model: Model, context: Context) -> list[Pass]:
        blocks, gone = model.vit.blocks, self.remove
        if gone is None:
            count = self._count(len(blocks))
            gone = _by_rising_divergence(model, context)[:count] if count else []
        model.vit.layers = nn.ModuleList(block for at, block in enumerate(blocks) if at not in gone)
        return [self.model_copy(update={"remove": sorted(set(gone))})]

    def _count(self, depth: int) -> int:
        return round(depth * (self.ratio or 0))


@torch.no_grad()
def _by_rising_divergence(model: Model, context: Context) -> list[int]:
    """Blocks in order of how far the answers move when each alone is left out."""
    network, blocks = model.vit, model.vit.blocks
    totals = torch.zeros(len(blocks))
    for pixels in context.images.batches(TRIAL_IMAGES, model.card.preprocessing, "Ranking blocks"):
        network.layers = nn.ModuleList(blocks)
        reference = network(pixels)
        for index in range(len(blocks)):
            network.layers = nn.ModuleList(blocks[:index] + blocks[index + 1 :])
            totals[index] += model.card.task.divergence(reference, network(pixels)).sum()
    return totals.argsort(stable=True).tolist()


class ReduceTokens(Pass):
    """`keep` says how many patch tokens are left, in one of three ways.

    - One share: those left at the end. Cuts start small and grow, as late ones cost least.
    - A list of shares, spread evenly from the first block to the last that can reduce.
    - A list of whole numbers: the count after each block.

    With the `method` windows, the first cut merges only within windows of two by two patches.
    """

    name: ClassVar[str] = "reduce_tokens"
    only_reshapes: ClassVar[bool] = True
    method: ReductionMethod | Literal["windows"] = "merge"
    keep: float | list[StrictInt] | list[float]

    @field_validator("keep", mode="before")
    @classmethod
    def _in_range(cls, keep: Any) -> Any:
        values = keep if isinstance(keep, list) else [keep]
        kinds = set(map(type, values))
        are_counts = isinstance(keep, list) and kinds == {int}
        are_numbers = values and kinds <= {int, float}
        if not (are_numbers and min(values) > 0 and (are_counts or max(values) <= 1)):
            raise ValueError(
                "give a share above 0 and up to 1, a list of shares, or a list of token counts"
            )
        if any(later > earlier for earlier, later in pairwise(values)):
            raise ValueError("tokens cannot come back, so no value may be above the one before")
        return keep

    def check(self, structure: Structure) -> ViTStructure:
        structure = structure.as_vit()
        return structure.with_blocks(
            block.model_copy(update={"reduction": reduction})
            for block, reduction in zip(structure.blocks, self._reductions(structure), strict=True)
        )

    def apply(self, model: Model, context: Context) -> list[Pass]:
        structure = model.vit.structure
        for block, reduction in zip(model.vit.blocks, self._reductions(structure), strict=True):
            block.reduction = reduction
        return [self.model_copy(update={"keep": self.counts(structure)})]

    def _reductions(self, structure: ViTStructure) -> list[TokenReduction | None]:
        """The schedule replaces any that the model had."""
        found: list[TokenReduction | None] = []
        method, (rows, columns) = "prune" if self.method == "prune" else "merge", structure.grid
        for before, after in pairwise([structure.patches, *self.counts(structure)]):
            in_windows = self.method == "windows" and after < before == structure.patches
            if in_windows and after < (least := -(-rows // 2) * -(-columns // 2)):
                raise InputError(f"each of the {least} windows keeps a token, so `keep` more.")
            cut = TokenReduction(method=method, keep=after, columns=columns if in_windows else None)
            found.append(cut if after < before else None)
        return found

    def counts(self, structure: ViTStructure) -> list[int]:
        depth, patches = len(structure.blocks), structure.patches
        if isinstance(self.keep, list) and all(isinstance(count, int) for count in self.keep):
            if len(self.keep) != depth or self.keep[0] > patches:
                raise InputError(
                    f"`keep` lists {len(self.keep)} counts from {self.keep[0]} down, but the model "
                    f"has {depth} blocks and {patches} patches. Give a count for each block, or "
                    "shares such as 0.4."
                )
            return [int(count) for count in self.keep]
        # The last block reads only the class token, so a cut there would save nothing.
        shares = self._shares(max(depth - 1, 1))
        counts = [patches]
        for block, share in enumerate(shares, start=1):
            count = max(1, round(patches * share))
            is_worth_it = count <= counts[-1] * (1 - SMALLEST_CUT) or block == len(shares)
            counts.append(count if is_worth_it else counts[-1])
        return [*counts[1:], counts[-1]][:depth]

    def _shares(self, blocks: int) -> list[float]:
        if isinstance(self.keep, list):
            places = np.linspace(1, 0, blocks)[::-1]
            shares = np.interp(places, np.linspace(0, 1, len(self.keep)), self.keep)
            return [float(share) for share in shares]
        return [1 - (1 - self.keep) * (block / blocks) ** 2 for block in range(1, blocks + 1)]


class LimitBank(Pass):
    """The bank is made as the model is exported, and then gets at most so many `centres`."""

    name: ClassVar[str] = "limit_bank"
    centres: int = Field(ge=1, le=MAX_CENTRES, strict=True)

    def check(self, structure: Structure) -> Structure:
        return structure

    def check_problem(self, model: Model, problem: Problem) -> None:
        if model.card.output_kind != ANOMALY:
            raise InputError(f"`{self.name}` is for an anomaly model. Leave it out.")

    def apply(self, model: Model, context: Context) -> list[Pass]:
        model.card.bank_centres = self.centres
        return [self]
