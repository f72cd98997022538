"""What a search may vary, and what each choice costs. A subnet is one choice of size and shape.

Costs are KL divergences from the original, and a subnet's is the sum of its choices'. Heads and MLP
units go in the order of OBS. Each choice is first tried alone. As choices interact, they are tried
again around a good subnet. Ranks need no trials, as gradients give their divergences.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.optimize import nnls
from torch import Tensor, nn

from vitedge.models.network import FACTORABLE, Factorable, TokenReduction, ViTStructure
from vitedge.passes.calibration import Covariance
from vitedge.passes.cut import Resize
from vitedge.passes.low_rank import Place, rank_choices
from vitedge.passes.prune import ObsPruner, PruneMlp
from vitedge.support.messages import track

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
    sizes = (Resize(scale=scale).image_size(original) for scale in scales if scale < 1)
    smaller = [original.model_copy(update={"image_size": size}) for size in sizes]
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


def mlp_step(original: ViTStructure) -> int:
    tile = PruneMlp(ratio=0.0).step(original)
    return tile * max(1, max(block.mlp_width for block in original.blocks) // (tile * MLP_STEPS))


def nearest(choices: list[int], wanted: float) -> int:
    return min(choices, key=lambda choice: abs(choice - wanted))


# Given a centre and subnets near it: each subnet's added divergence (subnets, images).
Measure = Callable[[Subnet, Sequence[Subnet]], np.ndarray]
TRIED_TOKEN_SHARES = 0.7, 0.4, 0.15
TRIED_WIDTH_SHARE = 0.75
NEAR_SHARE = 0.78
MIN_DIVERGENCE = 1e-6
# How far a first figure, and a second one, may be off, as shares of themselves.
FIRST_ERROR, SECOND_ERROR = 0.4, 0.15


@dataclass(frozen=True)
class Ranking:
    """`costs` has an entry for each of the space's choices. Only their ratios mean anything."""

    order: list[int]
    costs: list[float]


@dataclass(frozen=True)
class Rankings:
    """`ranks` has the divergence of each of the space's ranks."""

    heads: list[Ranking]
    mlps: list[Ranking]
    ranks: list[list[float]]


def rank(
    space: SearchSpace,
    consumers: list[nn.Linear],
    covariances: list[Covariance],
    importances: list[Tensor],
    by_rank: dict[Place, Tensor],
) -> Rankings:
    """`consumers` are each block's projection, and then each block's second MLP layer."""
    found, depth = [], len(space.original.blocks)
    for at, choices in enumerate(
        track([*space.heads, *space.mlps], "Ordering heads and units", "layers")
    ):
        group = consumers[at].in_features // choices[0]
        step = 1 if at < depth else mlp_step(space.original)
        layer = ObsPruner(consumers[at], covariances[at], importances[at], 0, group, step)
        costs = [0.0]
        for _ in choices[1:]:
            layer.remove(at_most=step)
            costs.append(layer.lost)
        found.append(Ranking(layer.removed, costs))
    ranks = [[0.0, *by_rank[place][each[1:]].tolist()] for place, each in space.ranks.items()]
    return Rankings(found[:depth], found[depth:], ranks)


@dataclass(frozen=True)
class SensitivityTable:
    """Rows are blocks, and columns follow the space's lists.

    A cut costs `tokens` at the count that leaves, less `tokens` at the count that enters.
    """

    space: SearchSpace
    sizes: np.ndarray
    drops: np.ndarray
    tokens: list[np.ndarray]
    heads: list[np.ndarray]
    mlps: list[np.ndarray]
    ranks: dict[Place, np.ndarray]

    def of(self, subnet: Subnet) -> float:
        dropped = [not config.heads for config in subnet.blocks]
        apart = self.sizes[self.space.sizes.index(subnet.size)] + self.drops[dropped].sum()
        for at, config in enumerate(subnet.blocks):
            for name, rank in config.ranks.items():
                apart += self.ranks[at, name][self.space.ranks[at, name].index(rank)]
        return float(apart + self.parts(subnet).sum())

    def parts(self, subnet: Subnet) -> np.ndarray:
        """(tokens | heads | MLP, block)."""
        space, found = self.space, np.zeros((3, len(subnet.blocks)))
        for at, (config, flow) in enumerate(zip(subnet.blocks, space.flows(subnet), strict=True)):
            if config.heads:
                before, after = (self.tokens[at][space.tokens.index(count)] for count in flow)
                heads = self.heads[at][space.heads[at].index(config.heads)]
                mlp = self.mlps[at][space.mlps[at].index(config.mlp)]
                found[:, at] = after - before, heads, mlp
        return found


def single_changes(space: SearchSpace) -> list[Subnet]:
    full, subnets = space.full_subnet, [space.at_size(size) for size in space.sizes[1:]]
    for at in range(len(full.blocks)):
        subnets += [full.changed(at, tokens=count) for count in _tried_tokens(space, at)]
        subnets += [full.changed(at, heads=_tried(space.heads[at]))]
        subnets += [full.changed(at, mlp=_tried(space.mlps[at]))]
        if space.can_drop(at):
            subnets.append(full.changed(at, heads=0, mlp=0))
    return [subnet for subnet in dict.fromkeys(subnets) if subnet != full]


def measure_table(space: SearchSpace, rankings: Rankings, measure: Measure) -> SensitivityTable:
    full, subnets = space.full_subnet, single_changes(space)
    divergences = measure(full, subnets).mean(1).clip(min=MIN_DIVERGENCE)
    found = dict(zip(subnets, divergences, strict=True))
    found[full] = 0

    def scaled(at: int, field: str, ranking: Ranking, choices: list[int]) -> np.ndarray:
        """The ranking gives the curve's shape, and the trial its height."""
        curve, value = np.array(ranking.costs) + 1e-30 * np.arange(len(choices)), _tried(choices)
        divergence = found[full.changed(at, **{field: value})]
        return np.asarray(curve * (divergence and divergence / curve[choices.index(value)]))

    tokens, heads, mlps = [], [], []
    for at in range(len(full.blocks)):
        tried = {n: found[full.changed(at, tokens=n)] for n in _tried_tokens(space, at)}
        tokens.append(_token_curve(space, tried))
        heads.append(scaled(at, "heads", rankings.heads[at], space.heads[at]))
        mlps.append(scaled(at, "mlp", rankings.mlps[at], space.mlps[at]))
    sizes = [found[space.at_size(size)] for size in space.sizes]
    drops = [found.get(full.changed(at, heads=0, mlp=0), np.inf) for at in range(len(tokens))]
    ranks = {place: np.array(each) for place, each in zip(space.ranks, rankings.ranks, strict=True)}
    return SensitivityTable(space, np.array(sizes), np.array(drops), tokens, heads, mlps, ranks)


def neighbours(space: SearchSpace, centre: Subnet) -> list[Subnet]:
    """One step further in each way."""
    subnets = []
    for at, config in enumerate(centre.blocks):
        if config.heads:
            tokens = nearest(space.tokens, NEAR_SHARE * config.tokens)
            subnets += [centre.changed(at, tokens=tokens)] if space.can_cut(at) else []
            heads = nearest(space.heads[at], NEAR_SHARE * config.heads)
            subnets += [centre.changed(at, heads=heads)]
            subnets += [centre.changed(at, mlp=nearest(space.mlps[at], NEAR_SHARE * config.mlp))]
    return [subnet for subnet in dict.fromkeys(subnets) if subnet != centre]


def refine(table: SensitivityTable, centre: Subnet, measure: Measure) -> SensitivityTable:
    """Rescale each curve to fit the trials around `centre`, as far as their noise allows."""
    if not (subnets := neighbours(table.space, centre)):
        return table
    added = measure(centre, subnets)
    expected = np.stack([(table.parts(subnet) - table.parts(centre)).ravel() for subnet in subnets])
    noise = added.std(1) / added.shape[1] ** 0.5
    noise = np.hypot(noise, SECOND_ERROR * abs(expected).sum(1)) + MIN_DIVERGENCE
    # What all share says nothing of which to prefer, and must not count against the first figures.
    common = max(float(np.median(added.mean(1) / (abs(expected.sum(1)) + MIN_DIVERGENCE))), 1)
    count = expected.shape[1]
    rows = np.concatenate([expected / noise[:, None], np.eye(count) / FIRST_ERROR])
    wanted = np.concatenate([added.mean(1) / common / noise, np.ones(count) / FIRST_ERROR])
    factors = nnls(rows, wanted)[0].clip(min=1 - 2 * FIRST_ERROR).reshape(3, -1)
    tokens, heads, mlps = (
        [curve * factor for curve, factor in zip(curves, row, strict=True)]
        for curves, row in zip((table.tokens, table.heads, table.mlps), factors, strict=True)
    )
    return replace(table, tokens=tokens, heads=heads, mlps=mlps)


def _tried(choices: list[int]) -> int:
    return nearest(choices[1:] or choices, TRIED_WIDTH_SHARE * choices[0])


def _tried_tokens(space: SearchSpace, index: int) -> list[int]:
    if not space.can_cut(index) or len(space.tokens) == 1:
        return []
    counts = {nearest(space.tokens[1:], share * space.tokens[0]) for share in TRIED_TOKEN_SHARES}
    return sorted(counts, reverse=True)


def _token_curve(space: SearchSpace, tried: dict[int, float]) -> np.ndarray:
    """A power law between the trials, in log(whole / count), and its square beyond them."""
    if not tried:
        return np.zeros(len(space.tokens))
    all_and_tried = np.array(space.tokens[1:]), np.array([*tried])
    depths, known = (np.log(np.log(space.tokens[0] / counts)) for counts in all_and_tried)
    inside = np.interp(depths, known, np.log(np.maximum.accumulate([*tried.values()])))
    return np.concatenate([[0], np.exp(inside + 2 * (depths - depths.clip(known[0], known[-1])))])
