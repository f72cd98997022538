"""Splitting layers into two thinner ones: see `pruning/factoring.py`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from vitedge.calibrate.statistics import Covariance
from vitedge.models.model import Model
from vitedge.models.structure import FACTORABLE, Factorable, Structure, ViTStructure
from vitedge.passes.base import Context, Pass, Ratio, require_vit
from vitedge.passes.pruning import factoring
from vitedge.passes.pruning.factoring import Place
from vitedge.support.errors import InputError
from vitedge.support.progress import track

Rank = Annotated[int, Field(ge=1, strict=True)]


class LowRank(Pass):
    """`ratio` is the share of the model's multiplications to save. `ranks` are for each block."""

    name: ClassVar[str] = "low_rank"
    only_reshapes: ClassVar[bool] = True
    ratio: Ratio | None = None
    ranks: list[dict[Factorable, Rank]] | None = None

    @model_validator(mode="after")
    def _says_which(self) -> Self:
        if self.ratio is None and self.ranks is None:
            raise ValueError("give `ratio`, the share of the work to save, such as 0.1")
        return self

    def check(self, structure: Structure) -> ViTStructure:
        structure = require_vit(structure)
        if self.ranks is None:
            lowest = {place: each[-1] for place, each in factoring.rank_choices(structure).items()}
            if (self.ratio or 0) > (most := _share_saved(structure, lowest)):
                raise InputError(
                    f"no ranks save {self.ratio} of this model's work. "
                    f"Use at most {int(100 * most) / 100}."
                )
            return structure  # which layers get which ranks is not known yet
        if len(self.ranks) != len(structure.blocks):
            raise InputError(
                f"`ranks` has {len(self.ranks)} entries, and the model has {len(structure.blocks)} "
                "blocks. Give one for each block, with {} for none, or only `ratio`."
            )
        for (index, name), rank in _by_place(self.ranks).items():
            block = structure.blocks[index]
            if name in block.ranks:
                raise InputError(f"{name} of block {index} is already factored. Leave it out.")
            if rank > (highest := block.highest_rank(name, structure.width)):
                remedy = f"Use at most {highest}" if highest else "Leave it out"
                raise InputError(
                    f"a rank of {rank} saves no work in {name} of block {index}. {remedy}."
                )
        return _with_ranks(structure, _by_place(self.ranks))

    def apply(self, model: Model, context: Context) -> list[Pass]:
        structure, blocks = model.vit.structure, model.vit.blocks
        self.check(structure)  # an earlier pass may have chosen the sizes since
        ranks, chooses = _by_place(self.ranks or []), self.ranks is None and self.ratio
        places = list(factoring.rank_choices(structure) if chooses else ranks)
        covariances = factoring.covariances(model, places, context) if places else {}
        if chooses:
            ranks = self._choose(model, covariances, context)
        for index, name in track(list(ranks), "Lowering ranks"):
            factoring.factor(blocks[index], name, ranks[index, name], covariances[index, name])
        return [self.model_copy(update={"ranks": _by_block(ranks, len(blocks))})]

    def _choose(
        self, model: Model, covariances: Mapping[Place, Covariance], context: Context
    ) -> dict[Place, int]:
        """Each step lowers the rank that adds the least divergence for the work that it saves."""
        structure = model.vit.structure
        divergences = factoring.rank_divergences(model, covariances, context)
        options = {
            (place, rank): (_share_saved(structure, {place: rank}), float(divergences[place][rank]))
            for place, ranks in factoring.rank_choices(structure).items()
            for rank in ranks
        }
        chosen: dict[Place, int] = {}
        while (missing := (self.ratio or 0) - _share_saved(structure, chosen)) > 0:
            prices = {}
            for (place, rank), (saved, lost) in options.items():
                saved_now, lost_now = options.get((place, chosen.get(place, 0)), (0, 0))
                if saved > saved_now:
                    prices[place, rank] = (lost - lost_now) / min(saved - saved_now, missing)
            place, rank = min(prices, key=prices.__getitem__)
            chosen[place] = rank
        return chosen


def _by_place(ranks: Sequence[Mapping[Factorable, int]]) -> dict[Place, int]:
    return {(index, name): each[name] for index, each in enumerate(ranks) for name in each}


def _by_block(ranks: Mapping[Place, int], depth: int) -> list[dict[Factorable, int]]:
    return [
        {name: ranks[index, name] for name in FACTORABLE if (index, name) in ranks}
        for index in range(depth)
    ]


def _with_ranks(structure: ViTStructure, ranks: Mapping[Place, int]) -> ViTStructure:
    added = zip(structure.blocks, _by_block(ranks, len(structure.blocks)), strict=True)
    blocks = tuple(block.model_copy(update={"ranks": block.ranks | new}) for block, new in added)
    return structure.model_copy(update={"blocks": blocks})


def _share_saved(structure: ViTStructure, ranks: Mapping[Place, int]) -> float:
    return 1 - _with_ranks(structure, ranks).macs(trimmed=True) / structure.macs(trimmed=True)
