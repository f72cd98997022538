"""What head pruning and MLP pruning share: their settings, checks and order of work."""

from abc import abstractmethod
from typing import ClassVar, Self

from pydantic import model_validator
from torch import Tensor, nn

from vitedge.calibrate.statistics import Covariance
from vitedge.models.model import Model
from vitedge.models.structure import Structure, ViTStructure
from vitedge.models.swin import SwinBlock
from vitedge.models.vit import Block
from vitedge.passes.base import Context, Index, Pass, Ratio
from vitedge.passes.pruning import obs
from vitedge.support.errors import InputError
from vitedge.support.progress import track

AnyBlock = Block | SwinBlock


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
        if not structure.has_tokens and not structure.blocks:
            raise InputError(
                f"it needs a plain Vision Transformer or a Swin, and {structure.architecture} is "
                "neither. Use the recipe `int8`."
            )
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
        return structure.model_copy(update={"blocks": tuple(blocks)})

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
            found = obs.input_covariances(model, watched, context, self.what)
            covariances = dict(zip(places, found, strict=True))
        remove = self.remove or self._choose(model, [*covariances.values()], context)
        for index, size in enumerate(track(self._sizes(structure), f"Removing {self.what}")):
            group = consumers[index].in_features // size
            channels = obs.channels_of(sorted(set(remove[index])), group)
            covariance = covariances.get(index) if self.repair else None
            self.cut(network.blocks[index], channels, covariance)
        return [self.model_copy(update={"remove": remove})]

    def _choose(
        self, model: Model, covariances: list[Covariance], context: Context
    ) -> list[list[int]]:
        structure = model.network.structure
        consumers = [self.consumer(block) for block in model.network.blocks]
        importances = obs.output_importances(model, consumers, context, self.what)
        sizes = self._sizes(structure)
        if structure.has_tokens:
            tokens = self.tokens(structure)
        else:
            images = min(context.calibration.pruning_images, len(context.images))
            tokens = [covariance.rows // images for covariance in covariances]
        layers = [
            obs.ObsPruner(
                consumer,
                covariances[index],
                importances[index],
                tokens[index],
                group=consumer.in_features // sizes[index],
                step=self.step(structure),
            )
            for index, consumer in enumerate(track(consumers, f"Weighing {self.what}"))
        ]
        return obs.cheapest_groups(layers, self.count(structure))

    def _sizes(self, structure: Structure) -> list[int]:
        return [getattr(block, self.size_field) for block in structure.blocks]

    def most(self, structure: Structure) -> int:
        return sum(size - 1 for size in self._sizes(structure))

    def count(self, structure: Structure) -> int:
        step = self.step(structure)
        return step * round(sum(self._sizes(structure)) * (self.ratio or 0) / step)
