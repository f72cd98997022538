"""Removing attention heads, and hidden units from the MLPs.

This is Optimal Brain Surgeon (OBS; Hassibi and Stork, 1992), grouped as in ZipLM (Kurtic et al.,
2023). A group of a layer's inputs is removed, and the layer is refitted to predict it from those
that stay. Its cost is the part that cannot be predicted. Unlike ZipLM, ours weighs that error by
the Fisher information at the layer's output, and so can compare the layers without a search.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from vitedge.models.model import Model
from vitedge.models.network import Structure, ViTStructure, linear_from, with_rows
from vitedge.models.swin import SwinBlock
from vitedge.models.vit import Block
from vitedge.passes.base import Context, Index, Pass, Ratio
from vitedge.passes.calibration import Covariance
from vitedge.passes.sensitivity import layer_outputs, observe_gradients, observe_inputs
from vitedge.support.messages import InputError, track

GRADIENT_IMAGES = 48
# A unit that is silent on the calibration images still fires on others, so it is not free.
UNSEEN_VARIANCE = 5
# Loading a weight takes about as long as using it on this many tokens.
WEIGHT_LOAD_IN_TOKENS = 16
# Matrix kernels work in tiles, so a width or a rank between two multiples of this saves nothing.
TILE = 32
AnyBlock = Block | SwinBlock


def input_covariances(
    model: Model, layers: Sequence[nn.Linear], context: Context, what: str
) -> list[Covariance]:
    covariances = [Covariance(layer.in_features) for layer in layers]
    count = context.calibration.pruning_images
    observe_inputs(
        model.network,
        _numbered(layers),
        context.images.batches(count, model.card.preprocessing, f"Measuring {what}"),
        lambda name, rows: covariances[int(name)].update(rows),
    )
    return covariances


def output_importances(
    model: Model, layers: Sequence[nn.Linear], context: Context, what: str
) -> list[Tensor]:
    """For each layer, the second moment of the gradient at its output, summed over tokens.

    Each image counts by its gradient's length, not by the square: one near a decision boundary
    would otherwise outweigh all the rest in the early blocks.
    """
    moments = [torch.zeros(layer.out_features, layer.out_features) for layer in layers]
    averages_tokens = not model.network.structure.has_class_token
    totals = torch.zeros(len(layers))

    def see(name: str, _: Tensor, gradient: Tensor, images: int) -> None:
        gradient = gradient.reshape(images, -1, gradient.shape[-1])  # a Swin's is by window
        lengths = gradient.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
        totals[int(name)] += lengths.sum()
        rows = (gradient / lengths.sqrt()).flatten(0, -2)
        moments[int(name)].addmm_(rows.T, rows)
        if averages_tokens:  # a mean does not cancel the error that an image's tokens share
            sums = (gradient / lengths.sqrt()).sum(1)
            moments[int(name)].addmm_(sums.T, sums)

    count = min(GRADIENT_IMAGES, context.calibration.pruning_images)
    batches = context.images.batches(count, model.card.preprocessing, f"Ranking {what}", size=2)
    run = layer_outputs(model.network, _numbered(layers))
    observe_gradients(run, model.card.task, batches, see, context.calibration.seed)
    return [moment * total for moment, total in zip(moments, totals, strict=True)]


class ObsPruner:
    """One layer's greedy removals. Inputs go in groups of `group`, `step` groups at a time.

    `lost` is what they have cost so far.
    """

    def __init__(
        self,
        layer: nn.Linear,
        covariance: Covariance,
        importance: Tensor,
        tokens: int,
        group: int,
        step: int,
    ) -> None:
        self.removed: list[int] = []
        self.lost = 0.0
        self._group, self._step = group, step
        self._work_saved = (tokens + WEIGHT_LOAD_IN_TOKENS) * layer.out_features
        factor = torch.linalg.cholesky(covariance.ridged(UNSEEN_VARIANCE))
        self._inverse = torch.cholesky_inverse(factor).float()
        levels, axes = torch.linalg.eigh(importance.double())
        self._weight = (axes * levels.clamp(min=0).sqrt()).T.float() @ layer.weight
        self._costs = self._group_costs()

    @property
    def spare(self) -> int:
        """How many groups can still go. One always stays."""
        return len(self._costs) - len(self.removed) - 1

    def next_cost(self) -> float:
        """What the next step costs in accuracy, for the work that it saves."""
        cheapest = self._costs.topk(min(self._step, self.spare), largest=False).values
        return float(cheapest.mean()) / self._work_saved

    def remove(self, at_most: int) -> int:
        groups = self._costs.topk(min(self._step, self.spare, at_most), largest=False).indices
        columns = channels_of(groups.tolist(), self._group)
        rows = self._inverse[columns]
        influence = torch.linalg.solve(rows[:, columns], rows)
        gone = self._weight[:, columns]
        self.lost += float(torch.linalg.solve(rows[:, columns], gone.T @ gone).trace())
        self._weight.addmm_(gone, influence, alpha=-1)
        self._inverse.addmm_(rows.T, influence, alpha=-1)
        self._inverse[columns, columns] = 1  # keeps the blocks of removed groups solvable
        self.removed += groups.tolist()
        self._costs = self._group_costs()
        return len(groups)

    def _group_costs(self) -> Tensor:
        size, count = self._group, len(self._inverse) // self._group
        blocks = self._inverse.reshape(count, size, count, size).diagonal(dim1=0, dim2=2)
        weights = self._weight.T.reshape(count, size, -1)
        costs: Tensor = torch.linalg.solve(blocks.permute(2, 0, 1), weights @ weights.mT)
        costs = costs.diagonal(dim1=1, dim2=2).sum(1)
        costs[self.removed] = torch.inf
        return costs


def cheapest_groups(layers: Sequence[ObsPruner], count: int) -> list[list[int]]:
    """Remove `count` groups in all, each step from the layer where it is cheapest."""
    left = count
    for done in track(range(count), "Choosing", "cuts"):
        if count - left <= done:
            open_layers = (layer for layer in layers if layer.spare)
            left -= min(open_layers, key=ObsPruner.next_cost).remove(at_most=left)
    return [sorted(layer.removed) for layer in layers]


def without_inputs(layer: nn.Linear, gone: Tensor, covariance: Covariance | None) -> nn.Linear:
    """The layer without those inputs: repaired, or without a covariance as if they were zero."""
    kept = others(gone, layer.in_features)
    weight, bias = layer.weight[:, kept], layer.bias.data
    if covariance is not None and len(gone):
        matrix, lost = covariance.ridged(), layer.weight[:, gone]
        factor = torch.linalg.cholesky(matrix[kept][:, kept])
        prediction = torch.cholesky_solve(matrix[kept][:, gone], factor).T.float()
        weight = weight + lost @ prediction
        bias = bias + lost @ (covariance.mean[gone] - prediction @ covariance.mean[kept])
    return linear_from(weight, bias)


def channels_of(groups: Sequence[int], size: int) -> Tensor:
    return (torch.tensor(groups, dtype=torch.long)[:, None] * size + torch.arange(size)).flatten()


def others(gone: Tensor, count: int) -> Tensor:
    channels = torch.arange(count)
    return channels[~torch.isin(channels, gone)]


def _numbered(layers: Sequence[nn.Linear]) -> dict[str, nn.Module]:
    return {str(index): layer for index, layer in enumerate(layers)}


class Pruning(Pass):
    """`ratio` is the share removed over all blocks; `remove` lists, for each block, which go.

    `repair` refits the next layer to make up for them.
    """

    only_reshapes: ClassVar[bool] = True
    what: ClassVar[str]
    size_field: ClassVar[str]
    ratio: Ratio | None = None
    remove: list[list[Index]] | None = None
    repair: bool = True

    @model_validator(mode="after")
    def _says_which(self) -> Self:
        if self.ratio is None and self.remove is None:
            raise ValueError("give `ratio`, the share to remove, such as 0.1")
        return self

    @abstractmethod
    def consumer(self, block: AnyBlock) -> nn.Linear:
        """The layer whose inputs are removed."""

    @abstractmethod
    def cut(self, block: AnyBlock, channels: Tensor, covariance: Covariance | None) -> None: ...

    @abstractmethod
    def tokens(self, structure: ViTStructure) -> list[int]:
        """For each block, how many tokens pass through what is removed."""

    def step(self, structure: Structure) -> int:
        return 1

    def check(self, structure: Structure) -> Structure:
        structure.with_blocks(structure.blocks)  # refuses a model that has none
        sizes = self._sizes(structure)
        if self.remove is None:
            if self.count(structure) > self.most(structure):
                most = self.most(structure) * 100 // sum(sizes) / 100
                raise InputError(
                    f"a ratio of {self.ratio} would leave a block with no {self.what}. "
                    f"Use at most {most}."
                )
            return structure  # which blocks lose how many is not known yet
        if len(self.remove) != len(sizes):
            raise InputError(
                f"`remove` has {len(self.remove)} lists, and the model has {len(sizes)} blocks. "
                "Give a list for each block, or only `ratio`."
            )
        blocks = []
        for index, (block, size) in enumerate(zip(structure.blocks, sizes, strict=True)):
            gone = set(self.remove[index])
            if max(gone, default=0) >= size or len(gone) == size:
                raise InputError(
                    f"block {index} has {size} {self.what}. Name them from 0 to {size - 1}, and "
                    "leave at least one."
                )
            blocks.append(block.model_copy(update={self.size_field: size - len(gone)}))
        return structure.with_blocks(blocks)

    def apply(self, model: Model, context: Context) -> list[Pass]:
        network, structure = model.network, model.network.structure
        self.check(structure)  # an earlier pass may have chosen the sizes since
        consumers = [self.consumer(block) for block in network.blocks]
        if self.remove is None and not self.count(structure):
            return [self.model_copy(update={"remove": [[] for _ in consumers]})]
        places = [at for at in range(len(consumers)) if self.remove is None or self.remove[at]]
        covariances = {}
        if places and (self.repair or self.remove is None):
            watched = [consumers[at] for at in places]
            found = input_covariances(model, watched, context, self.what)
            covariances = dict(zip(places, found, strict=True))
        remove = self.remove or self._choose(model, [*covariances.values()], context)
        for index, size in enumerate(
            track(self._sizes(structure), f"Removing {self.what}", "blocks")
        ):
            group = consumers[index].in_features // size
            channels = channels_of(sorted(set(remove[index])), group)
            covariance = covariances.get(index) if self.repair else None
            self.cut(network.blocks[index], channels, covariance)
        return [self.model_copy(update={"remove": remove})]

    def _choose(
        self, model: Model, covariances: list[Covariance], context: Context
    ) -> list[list[int]]:
        structure = model.network.structure
        consumers = [self.consumer(block) for block in model.network.blocks]
        importances = output_importances(model, consumers, context, self.what)
        sizes = self._sizes(structure)
        if isinstance(structure, ViTStructure):
            tokens = self.tokens(structure)
        else:
            images = min(context.calibration.pruning_images, len(context.images))
            tokens = [covariance.rows // images for covariance in covariances]
        layers = [
            ObsPruner(
                consumer,
                covariances[index],
                importances[index],
                tokens[index],
                group=consumer.in_features // sizes[index],
                step=self.step(structure),
            )
            for index, consumer in enumerate(track(consumers, f"Weighing {self.what}", "blocks"))
        ]
        return cheapest_groups(layers, self.count(structure))

    def _sizes(self, structure: Structure) -> list[int]:
        return [getattr(block, self.size_field) for block in structure.blocks]

    def most(self, structure: Structure) -> int:
        return sum(size - 1 for size in self._sizes(structure))

    def count(self, structure: Structure) -> int:
        step = self.step(structure)
        return step * round(sum(self._sizes(structure)) * (self.ratio or 0) / step)


class PruneHeads(Pruning):
    name: ClassVar[str] = "prune_heads"
    what: ClassVar[str] = "heads"
    size_field: ClassVar[str] = "heads"

    def consumer(self, block: AnyBlock) -> nn.Linear:
        return block.proj

    def cut(self, block: AnyBlock, channels: Tensor, covariance: Covariance | None) -> None:
        block.keep_head_channels(others(channels, block.proj.in_features))
        block.proj = without_inputs(block.proj, channels, covariance)

    def tokens(self, structure: ViTStructure) -> list[int]:
        *counts, last, _ = structure.token_counts()
        # The last block still computes keys and values, half of its weights, for every token.
        return [*counts, last // 2 if structure.last_tokens else last]


class PruneMlp(Pruning):
    name: ClassVar[str] = "prune_mlp"
    what: ClassVar[str] = "MLP units"
    size_field: ClassVar[str] = "mlp_width"

    def consumer(self, block: AnyBlock) -> nn.Linear:
        return block.fc2

    def cut(self, block: AnyBlock, channels: Tensor, covariance: Covariance | None) -> None:
        block.fc1 = with_rows(block.fc1, others(channels, block.fc1.out_features))
        block.fc2 = without_inputs(block.fc2, channels, covariance)

    def tokens(self, structure: ViTStructure) -> list[int]:
        _, *counts, last = structure.token_counts()
        return [*counts, structure.last_tokens or last]

    def step(self, structure: Structure) -> int:
        widest = max(block.mlp_width for block in structure.blocks)
        return TILE if widest >= 16 * TILE else 1
