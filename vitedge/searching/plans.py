"""The shapes that a search may give a ViT."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from vitedge.models.structure import TokenReduction, ViTStructure
from vitedge.passes.prune_mlp import PruneMlp
from vitedge.passes.resize import Resize

SCALES = 1, 13 / 14, 12 / 14, 10 / 14
# Matrix kernels take this many rows at a time, so a count between two multiples saves little.
CPU_TOKEN_TILE, GPU_TOKEN_TILE = 6, 16
MOST_TOKEN_COUNTS = 50
MLP_STEPS = 24


@dataclass(frozen=True)
class Slot:
    """What is left of a block, and the patch tokens that leave it. With no heads, it is gone."""

    tokens: int
    heads: int
    mlp: int


@dataclass(frozen=True)
class Plan:
    size: tuple[int, int]
    slots: tuple[Slot, ...]

    def changed(self, index: int, **changes: int) -> Self:
        """Later blocks are left no more tokens than this one is."""
        slot = replace(self.slots[index], **changes)
        later = [replace(s, tokens=min(s.tokens, slot.tokens)) for s in self.slots[index + 1 :]]
        return replace(self, slots=(*self.slots[:index], slot, *later))


@dataclass(frozen=True)
class Space:
    """The choices for one model. Each list starts with the whole, and falls."""

    whole: ViTStructure
    sizes: list[tuple[int, int]]
    tokens: list[int]
    heads: list[list[int]]
    mlps: list[list[int]]

    @property
    def untouched(self) -> Plan:
        slots = (Slot(self.whole.patches, b.heads, b.mlp_width) for b in self.whole.blocks)
        return Plan(self.whole.image_size, tuple(slots))

    def patches(self, size: tuple[int, int]) -> int:
        return (size[0] // self.whole.patch_size) * (size[1] // self.whole.patch_size)

    def at_size(self, size: tuple[int, int]) -> Plan:
        return replace(self.untouched.changed(0, tokens=self.patches(size)), size=size)

    def flows(self, plan: Plan) -> list[tuple[int, int]]:
        """The patch tokens that enter and leave each block."""
        return list(pairwise([self.patches(plan.size), *(slot.tokens for slot in plan.slots)]))

    def can_cut(self, index: int) -> bool:
        """A last block that computes only the class token would save nothing."""
        return index < len(self.whole.blocks) - 1 or not self.whole.last_tokens

    def can_drop(self, index: int) -> bool:
        return index < len(self.whole.blocks) - 1

    def structure(self, plan: Plan) -> ViTStructure:
        blocks = []
        for block, slot, (before, after) in zip(
            self.whole.blocks, plan.slots, self.flows(plan), strict=True
        ):
            cut = TokenReduction(method="merge", keep=after) if after < before else None
            shape = {"heads": slot.heads, "mlp_width": slot.mlp, "reduction": cut}
            blocks += [block.model_copy(update=shape)] * bool(slot.heads)
        return self.whole.model_copy(update={"image_size": plan.size, "blocks": tuple(blocks)})


def space_of(whole: ViTStructure, on_gpu: bool) -> Space:
    smaller = [Resize(scale=scale).check_vit(whole) for scale in SCALES[1:]]
    shapes = {shape.patches: shape for shape in [*smaller, whole]}
    tile = GPU_TOKEN_TILE if on_gpu else CPU_TOKEN_TILE
    tile *= -(-whole.patches // (tile * MOST_TOKEN_COUNTS))
    counts = {count for count in range(-whole.prefix_tokens, whole.patches, tile) if count > 0}
    return Space(
        whole,
        [shapes[patches].image_size for patches in sorted(shapes, reverse=True)],
        sorted(counts.union(shapes), reverse=True),
        [list(range(block.heads, 0, -1)) for block in whole.blocks],
        [list(range(block.mlp_width, 0, -mlp_step(whole))) for block in whole.blocks],
    )


def mlp_step(whole: ViTStructure) -> int:
    tile = PruneMlp(ratio=0.0).step(whole)
    return tile * max(1, max(block.mlp_width for block in whole.blocks) // (tile * MLP_STEPS))


def nearest(choices: list[int], wanted: float) -> int:
    return min(choices, key=lambda choice: abs(choice - wanted))
