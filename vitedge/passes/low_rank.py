"""Low-rank factoring by a layer's outputs, as in AAFM (Yu and Wu, 2023).

A ViT's weights have full rank, but its early activations do not. So a layer becomes two thinner
ones, which keep only the leading principal components of its outputs. Ours factors the query, key
and value as one layer, and weighs each rank by the Fisher information.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from vitedge.models.model import Model
from vitedge.models.network import FACTORABLE, Factorable, Structure, ViTStructure, linear_from
from vitedge.models.vit import Block
from vitedge.passes.base import Context, Pass, Ratio
from vitedge.passes.calibration import Covariance
from vitedge.passes.prune import GRADIENT_IMAGES, TILE
from vitedge.passes.sensitivity import forward_hooks, layer_outputs, sensitivities
from vitedge.support.messages import InputError, track

# A block's index, and a layer in it.
Place = tuple[int, Factorable]
# A narrow model's ranks go in steps of less than a tile, so that its width has this many.
MIN_STEPS = 6
Rank = Annotated[int, Field(ge=1, strict=True)]


def rank_choices(structure: ViTStructure) -> dict[Place, list[int]]:
    """For each layer that is not factored yet, the ranks that save work, from the highest down."""
    step = min(TILE, max(structure.width // MIN_STEPS, 1))
    choices = {
        (index, name): [*range(step, block.highest_rank(name, structure.width) + 1, step)][::-1]
        for index, block in enumerate(structure.blocks)
        for name in FACTORABLE
        if name not in block.ranks
    }
    return {place: ranks for place, ranks in choices.items() if ranks}


@torch.no_grad()
def layer_covariances(
    model: Model, places: Collection[Place], context: Context
) -> dict[Place, Covariance]:
    """Of the side that has the model's width: the outputs of `fc2`, and the others' inputs.

    They come from the first half of the images, which leaves the rest to judge the ranks.
    """
    network = model.vit
    names = {f"layers.{at}.{'key' if name == 'qkv' else name}": (at, name) for at, name in places}
    found = {place: Covariance(network.structure.width) for place in places}

    def see(name: str, given: Tensor, output: Tensor) -> None:
        found[names[name]].update((output if name.endswith("fc2") else given).flatten(0, 1))

    count = -(-_image_count(context) // 2)
    with forward_hooks({name: network.linear(name) for name in names}, see):
        for pixels in context.images.batches(count, model.card.preprocessing, "Measuring layers"):
            network(pixels)
    return found


@torch.no_grad()
def factor(block: Block, name: Factorable, rank: int, covariance: Covariance) -> nn.Linear:
    """Replace the layer by its two factors, and give the first."""
    parts = ("query", "key", "value") if name == "qkv" else (name,)
    layers: list[nn.Linear] = [getattr(block, part) for part in parts]
    weight = torch.cat([layer.weight for layer in layers])
    bias = torch.cat([layer.bias for layer in layers])
    if name == "fc2":
        mean, axes = covariance.mean, _principal_axes(covariance.matrix(), rank)
    else:
        # The outputs span no more directions than the inputs, so the small problem is solved.
        span, square = torch.linalg.qr(weight)
        mean = weight @ covariance.mean + bias
        axes = span @ _principal_axes(square @ covariance.matrix() @ square.T, rank)
    first = linear_from(axes.T @ weight, axes.T @ (bias - mean))
    if name == "fc2":
        block.fc2, block.fc2_basis = first, linear_from(axes, mean.clone())
        return first
    setattr(block, f"{name}_basis", first)
    for part, rows, means in zip(parts, *(x.chunk(len(parts)) for x in (axes, mean)), strict=True):
        setattr(block, part, linear_from(rows.clone(), means.clone()))
    return first


def rank_divergences(
    model: Model, measured: Mapping[Place, Covariance], context: Context
) -> dict[Place, Tensor]:
    """For each layer, entry r is the divergence that factoring it alone at rank r causes.

    At full rank the factors change nothing, and their gradients show what each component is worth.
    """
    exact, width, firsts = copy.deepcopy(model), model.vit.structure.width, {}
    for index, name in track(list(measured), "Factoring layers", "layers"):
        block = exact.vit.blocks[index]
        firsts[f"{index}.{name}"] = factor(block, name, width, measured[index, name])

    def effects(name: str, values: Tensor, gradient: Tensor, _: int) -> list[tuple[str, Tensor]]:
        components = functional.linear(values, firsts[name].weight, firsts[name].bias)
        return [(name, (components * gradient).sum(1).flip(1).cumsum(1))]

    total = _image_count(context)
    count = min(GRADIENT_IMAGES, max(total // 2, 1))
    preprocessing = model.card.preprocessing
    batches = context.images.batches(count, preprocessing, "Weighing ranks", 2, total - count)
    run = layer_outputs(exact.network, firsts)
    found = sensitivities(run, exact.card.task, batches, effects, context.calibration.seed)
    # A lower rank can seem to lose less only by chance.
    return {(at, name): found[f"{at}.{name}"].cummax(0).values.flip(0) for at, name in measured}


def _principal_axes(covariance: Tensor, count: int) -> Tensor:
    axes: Tensor = torch.linalg.eigh(covariance.double()).eigenvectors
    return axes.flip(1)[:, :count].float()


def _image_count(context: Context) -> int:
    return min(context.calibration.pruning_images, len(context.images))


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
        structure = structure.as_vit()
        if self.ranks is None:
            lowest = {place: each[-1] for place, each in rank_choices(structure).items()}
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
        places = list(rank_choices(structure) if chooses else ranks)
        covariances = layer_covariances(model, places, context) if places else {}
        if chooses:
            ranks = self._choose(model, covariances, context)
        for index, name in track(list(ranks), "Lowering ranks", "layers"):
            factor(blocks[index], name, ranks[index, name], covariances[index, name])
        return [self.model_copy(update={"ranks": _by_block(ranks, len(blocks))})]

    def _choose(
        self, model: Model, covariances: Mapping[Place, Covariance], context: Context
    ) -> dict[Place, int]:
        """Each step lowers the rank that adds the least divergence for the work that it saves."""
        structure = model.vit.structure
        divergences = rank_divergences(model, covariances, context)
        options = {
            (place, rank): (_share_saved(structure, {place: rank}), float(divergences[place][rank]))
            for place, ranks in rank_choices(structure).items()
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
    return structure.with_blocks(x.model_copy(update={"ranks": x.ranks | new}) for x, new in added)


def _share_saved(structure: ViTStructure, ranks: Mapping[Place, int]) -> float:
    return 1 - _with_ranks(structure, ranks).macs(trimmed=True) / structure.macs(trimmed=True)
