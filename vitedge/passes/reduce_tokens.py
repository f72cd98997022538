"""Fewer tokens in later blocks, with a fixed count for each: see `models/token_reduction.py`."""

from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from pydantic import StrictInt, field_validator

from vitedge.models.model import Model
from vitedge.models.structure import ReductionMethod, Structure, TokenReduction, ViTStructure
from vitedge.models.vit import ViT
from vitedge.passes.base import Context, Pass, require_vit
from vitedge.support.errors import InputError

# Choosing tokens takes about as long as this share of them takes in one block.
SMALLEST_CUT = 0.03


class ReduceTokens(Pass):
    """`keep` says how many patch tokens are left, in one of three ways.

    - One share: those left at the end. Cuts start small and grow, as late ones cost least.
    - A list of shares, spread evenly from the first block to the last that can reduce.
    - A list of whole numbers: the count after each block.
    """

    name: ClassVar[str] = "reduce_tokens"
    only_reshapes: ClassVar[bool] = True
    method: ReductionMethod = "merge"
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
        structure = require_vit(structure)
        blocks = tuple(
            block.model_copy(update={"reduction": reduction})
            for block, reduction in zip(structure.blocks, self._reductions(structure), strict=True)
        )
        return structure.model_copy(update={"blocks": blocks})

    def apply(self, model: Model, context: Context) -> list[Pass]:
        self.schedule(model.vit)
        return [self.model_copy(update={"keep": self.counts(model.vit.structure)})]

    def schedule(self, network: ViT) -> None:
        reductions = self._reductions(network.structure)
        for block, reduction in zip(network.blocks, reductions, strict=True):
            block.reduction = reduction

    def _reductions(self, structure: ViTStructure) -> list[TokenReduction | None]:
        """The schedule replaces any that the model had."""
        return [
            TokenReduction(method=self.method, keep=after) if after < before else None
            for before, after in pairwise([structure.patches, *self.counts(structure)])
        ]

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
