"""The Pareto front of divergence against latency, by Lagrangian relaxation.

For one multiplier, the best subnet is a shortest path: blocks are the stages, and token counts the
states. SPDY (Frantar and Alistarh, 2022) solves for layers' sparsities alike; here the tokens tie
each block to the next. Sweeping the multiplier gives the front.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from vitedge.models.network import FACTORABLE, Factorable
from vitedge.recipe_search import latency as work
from vitedge.recipe_search.latency import LatencyModel
from vitedge.recipe_search.space import WHOLE, BlockConfig, SensitivityTable, Subnet

# The divergence that is worth the whole model's time runs between these.
MULTIPLIERS = np.geomspace(1e-4, 1e4, 800)
PARTS = "embed", "head", "query", "key", "value", "proj", "fc1", "fc2"
BASES = tuple(f"{name}_basis" for name in FACTORABLE)
# Of subnets that tie, the one that changes less wins.
TIE = 1e-12


@dataclass(frozen=True)
class ParetoPoint:
    """`multiplier` is the divergence that a millisecond is worth, at this point of the front."""

    subnet: Subnet
    milliseconds: float
    divergence: float
    multiplier: float


@dataclass(frozen=True)
class _Choice:
    """One field of a `BlockConfig`, with the divergence and the milliseconds of each value."""

    field: str
    values: list[int]
    divergences: np.ndarray
    milliseconds: np.ndarray

    def costs(self, multiplier: float) -> np.ndarray:
        return np.asarray(multiplier * self.milliseconds + self.divergences)


@dataclass(frozen=True)
class _Half:
    """A block's attention or its MLP.

    `width` has times by (tokens, value), and each of `ranks` those that it adds, by (tokens, width,
    value). Once the tokens and the width are given, each rank can be chosen alone.
    """

    width: _Choice
    ranks: list[_Choice]

    def best(self, multiplier: float) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """For each token count: the least cost, and the value of each field that gives it."""
        by_rank = [choice.costs(multiplier) for choice in self.ranks]
        costs = self.width.costs(multiplier) + sum(each.min(2) for each in by_rank)
        states, widths = np.arange(len(costs)), costs.argmin(1)
        fields = {self.width.field: np.array(self.width.values)[widths]}
        for choice, each in zip(self.ranks, by_rank, strict=True):
            fields[choice.field] = np.array(choice.values)[each[states, widths].argmin(1)]
        return costs.min(1), fields


class ParetoSolver:
    def __init__(self, table: SensitivityTable, latency: LatencyModel, in_int8: bool) -> None:
        self.table, self.latency, self.in_int8 = table, latency, in_int8
        self._space = space = table.space
        original, width, coefficients = space.original, space.original.width, latency.coefficients
        parts = PARTS + BASES if in_int8 else ()
        counts = [original.prefix_tokens + count for count in space.tokens]
        ends = (original.model_copy(update={"image_size": size}) for size in space.sizes)
        self._ends = np.array([work.ends_work(shape, parts) for shape in ends]) @ coefficients
        self._cuts = np.array([work.cut_work(count) for count in counts]) @ coefficients
        self._attention, self._mlp, keys = [], [], np.array(counts)[:, None, None]
        for at, block in enumerate(original.blocks):
            rows = keys if space.can_cut(at) else np.full_like(keys, original.last_tokens)
            inner = block.head_width * np.array(space.heads[at])[:, None]
            attention = partial(work.attention_work, width, inner, keys, rows, parts)
            mlp = partial(work.mlp_work, width, np.array(space.mlps[at])[:, None], rows, parts)
            heads = "heads", space.heads[at], table.heads[at]
            self._attention.append(self._half(at, heads, ["qkv"], attention))
            units = "mlp", space.mlps[at], table.mlps[at]
            self._mlp.append(self._half(at, units, ["fc1", "fc2"], mlp))

    def point(self, subnet: Subnet, multiplier: float = 0) -> ParetoPoint:
        shape = self._space.structure(subnet)
        milliseconds = self.latency.of(shape, shape.layer_names if self.in_int8 else ())
        return ParetoPoint(subnet, milliseconds, self.table.of(subnet), multiplier)

    def front(self, spacing: float) -> list[ParetoPoint]:
        """Slowest first, each faster by at least `spacing`."""
        original = self.point(self._space.full_subnet).milliseconds
        front: list[ParetoPoint] = []
        for multiplier in [0, *MULTIPLIERS / original]:
            subnet = self.best(multiplier)
            if front and subnet == front[-1].subnet:
                continue
            point = self.point(subnet, float(multiplier))
            if not front or point.milliseconds <= front[-1].milliseconds * (1 - spacing):
                front.append(point)
        return front

    def best(self, multiplier: float) -> Subnet:
        """The subnet with the least divergence + `multiplier` x milliseconds."""
        space, table = self._space, self.table
        starts = [space.tokens.index(space.patches(size)) for size in space.sizes]
        totals = np.full(len(space.tokens), np.inf)
        totals[starts] = table.sizes + multiplier * self._ends
        ways = []
        for at in range(len(space.original.blocks)):
            totals, origins, way = self._through_block(at, totals, multiplier)
            ways.append((origins, way))
        state, blocks = int(totals.argmin()), []
        for origins, way in reversed(ways):
            fields = {field: int(values[state]) for field, values in way.items()}
            blocks.append(BlockConfig(space.tokens[state], **fields))
            state = int(origins[state])
        return Subnet(space.sizes[starts.index(state)], tuple(reversed(blocks)))

    def _half(
        self,
        at: int,
        width: tuple[str, list[int], np.ndarray],
        layers: list[Factorable],
        work_with: Callable[[work.Ranks], np.ndarray],
    ) -> _Half:
        given, coefficients = self._space.original.blocks[at].ranks, self.latency.coefficients
        whole, ranks = work_with(given) @ coefficients, []
        for name in layers:
            if values := self._space.ranks.get((at, name)):
                added = work_with({**given, name: np.array(values)}) @ coefficients - whole
                added[..., values.index(WHOLE)] = 0
                ranks.append(_Choice(name, values, self.table.ranks[at, name], added))
        return _Half(_Choice(*width, whole[..., 0]), ranks)

    def _through_block(
        self, at: int, totals: np.ndarray, multiplier: float
    ) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """For each count that leaves: the least total, the state before, and the block's fields."""
        space, table, states = self._space, self.table, np.arange(len(totals))
        attention, attention_fields = self._attention[at].best(multiplier)
        mlp, mlp_fields = self._mlp[at].best(multiplier)
        cuts = table.tokens[at] - table.tokens[at][:, None] + multiplier * self._cuts[:, None] + TIE
        cuts[(states[:, None] > states) | (not space.can_cut(at))] = np.inf
        cuts[states, states] = 0
        routes = (totals + attention)[:, None] + cuts + mlp
        origins, kept = routes.argmin(0), routes.min(0)
        fields = {field: values[origins] for field, values in attention_fields.items()} | mlp_fields
        dropped = totals + table.drops[at]
        stays = kept <= dropped
        fields = {field: values * stays for field, values in fields.items()}
        return np.minimum(kept, dropped), np.where(stays, origins, states), fields
