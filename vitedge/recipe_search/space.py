"""What a search may vary. A subnet is one choice of size and of each block's shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from vitedge.models.structure import FACTORABLE, Factorable, TokenReduction, ViTStructure
from vitedge.passes.cut import Resize
from vitedge.passes.low_rank import Place, rank_choices
from vitedge.passes.prune import PruneMlp

SCALES = 1, 13 / 14, 12 / 14, 10 / 14
# Matrix kernels take this many rows at a time, so a count between two multiples saves little.
CPU_TOKEN_TILE, GPU_TOKEN_TILE = 6, 16
MAX_TOKEN_COUNTS = 50
MLP_STEPS = 24
# In place of a rank, for a layer that is not factored.
WHOLE = 0


@dataclass(frozen=True)
class BlockConfig:
    """What is left of a block, and the patch tokens that leave it. With no heads, it is gone."""

    tokens: int
    heads: int
    mlp: int
    qkv: int = WHOLE
    fc1: int = WHOLE
    fc2: int = WHOLE

    @property
    def ranks(self) -> dict[Factorable, int]:
        return {name: rank for name in FACTORABLE if (rank := getattr(self, name)) != WHOLE}


@dataclass(frozen=True)
class Subnet:
    size: tuple[int, int]
    blocks: tuple[BlockConfig, ...]

    def changed(self, index: int, **changes: int) -> Self:
        """Later blocks are left no more tokens than this one is."""
        config = replace(self.blocks[index], **changes)
        later = [replace(s, tokens=min(s.tokens, config.tokens)) for s in self.blocks[index + 1 :]]
        return replace(self, blocks=(*self.blocks[:index], config, *later))


@dataclass(frozen=True)
class SearchSpace:
    """The choices for one model. Each list starts with the whole, and falls."""

    original: ViTStructure
    sizes: list[tuple[int, int]]
    tokens: list[int]
    heads: list[list[int]]
    mlps: list[list[int]]
    ranks: dict[Place, list[int]]

    @property
    def full_subnet(self) -> Subnet:
        patches = self.original.patches
        blocks = (BlockConfig(patches, each.heads, each.mlp_width) for each in self.original.blocks)
        return Subnet(self.original.image_size, tuple(blocks))

    def patches(self, size: tuple[int, int]) -> int:
        return (size[0] // self.original.patch_size) * (size[1] // self.original.patch_size)

    def at_size(self, size: tuple[int, int]) -> Subnet:
        return replace(self.full_subnet.changed(0, tokens=self.patches(size)), size=size)

    def with_tokens(self, counts: Sequence[int]) -> Subnet:
        """The full subnet, with the token schedule that is nearest to `counts`."""
        subnet = self.full_subnet
        for index, count in enumerate(counts):
            if self.can_cut(index):
                subnet = subnet.changed(index, tokens=nearest(self.tokens, count))
        return subnet

    def flows(self, subnet: Subnet) -> list[tuple[int, int]]:
        """The patch tokens that enter and leave each block."""
        leaving = (config.tokens for config in subnet.blocks)
        return list(pairwise([self.patches(subnet.size), *leaving]))

    def can_cut(self, index: int) -> bool:
        """A last block that computes only the class token would save nothing."""
        return index < len(self.original.blocks) - 1 or not self.original.last_tokens

    def can_drop(self, index: int) -> bool:
        return index < len(self.original.blocks) - 1

    def structure(self, subnet: Subnet) -> ViTStructure:
        blocks = []
        by_block = zip(self.original.blocks, subnet.blocks, self.flows(subnet), strict=True)
        for block, config, (before, after) in by_block:
            cut = TokenReduction(method="merge", keep=after) if after < before else None
            shape = {"heads": config.heads, "mlp_width": config.mlp, "reduction": cut}
            if config.heads:
                ranks = block.ranks | config.ranks
                blocks.append(block.model_copy(update={**shape, "ranks": ranks}))
        return self.original.model_copy(update={"image_size": subnet.size, "blocks": tuple(blocks)})


def search_space(
    original: ViTStructure, on_gpu: bool, scales: Sequence[float] = SCALES
) -> SearchSpace:
    smaller = [resized(original, scale) for scale in scales if scale < 1]
    shapes = {shape.patches: shape for shape in [*smaller, original]}
    tile = GPU_TOKEN_TILE if on_gpu else CPU_TOKEN_TILE
    tile *= -(-original.patches // (tile * MAX_TOKEN_COUNTS))
    counts = {n for n in range(-original.prefix_tokens, original.patches, tile) if n > 0}
    return SearchSpace(
        original,
        [shapes[patches].image_size for patches in sorted(shapes, reverse=True)],
        sorted(counts.union(shapes), reverse=True),
        [list(range(block.heads, 0, -1)) for block in original.blocks],
        [list(range(block.mlp_width, 0, -mlp_step(original))) for block in original.blocks],
        {place: [WHOLE, *ranks] for place, ranks in rank_choices(original).items()},
    )


def resized(structure: ViTStructure, scale: float) -> ViTStructure:
    return structure.model_copy(update={"image_size": Resize(scale=scale).image_size(structure)})


def mlp_step(original: ViTStructure) -> int:
    tile = PruneMlp(ratio=0.0).step(original)
    return tile * max(1, max(block.mlp_width for block in original.blocks) // (tile * MLP_STEPS))


def nearest(choices: list[int], wanted: float) -> int:
    return min(choices, key=lambda choice: abs(choice - wanted))
