"""The Pareto front of divergence against latency, by Lagrangian relaxation.

For one multiplier, the best subnet is a shortest path: blocks are the stages, and token counts the
states. SPDY (Frantar and Alistarh, 2022) solves for layers' sparsities alike; here the tokens tie
each block to the next. Sweeping the multiplier gives the front.
"""

from dataclasses import dataclass

import numpy as np

from vitedge.recipe_search.accuracy.sensitivity import SensitivityTable
from vitedge.recipe_search.latency import model as work
from vitedge.recipe_search.latency.model import LatencyModel
from vitedge.recipe_search.space import BlockConfig, Subnet

# The divergence that is worth the whole model's time runs between these.
MULTIPLIERS = np.geomspace(1e-4, 1e4, 800)
PARTS = "embed", "head", "query", "key", "value", "proj", "fc1", "fc2"
# Neighbours on a front differ in latency by at least these shares.
COARSE, FINE = 0.08, 0.015
# Of subnets that tie, the one that changes less wins.
TIE = 1e-12


@dataclass(frozen=True)
class ParetoPoint:
    """`multiplier` is the divergence that a millisecond is worth, at this point of the front."""

    subnet: Subnet
    milliseconds: float
    divergence: float
    multiplier: float


class ParetoSolver:
    def __init__(self, table: SensitivityTable, latency: LatencyModel, in_int8: bool) -> None:
        self.table, self.latency, self.in_int8 = table, latency, in_int8
        self._space = space = table.space
        original, width, coefficients = space.original, space.original.width, latency.coefficients
        parts = PARTS if in_int8 else ()
        counts = [original.prefix_tokens + count for count in space.tokens]
        ends = (original.model_copy(update={"image_size": size}) for size in space.sizes)
        self._ends = np.array([work.ends_work(shape, parts) for shape in ends]) @ coefficients
        self._cuts = np.array([work.cut_work(count) for count in counts]) @ coefficients
        self._attention, self._mlp = [], []
        for at, block in enumerate(original.blocks):
            wanted = None if space.can_cut(at) else original.last_tokens
            inner = [heads * block.head_width for heads in space.heads[at]]
            attention, mlp = [], []
            for n in counts:
                rows = wanted or n
                attention.append([work.attention_work(width, k, n, rows, parts) for k in inner])
                mlp.append([work.mlp_work(width, k, rows, parts) for k in space.mlps[at]])
            self._attention.append(np.array(attention) @ coefficients)
            self._mlp.append(np.array(mlp) @ coefficients)

    def milliseconds(self, subnet: Subnet) -> float:
        shape = self._space.structure(subnet)
        return self.latency.of(shape, shape.layer_names if self.in_int8 else ())

    def point(self, subnet: Subnet, multiplier: float = 0) -> ParetoPoint:
        return ParetoPoint(subnet, self.milliseconds(subnet), self.table.of(subnet), multiplier)

    def front(self, spacing: float, like: Subnet | None = None) -> list[ParetoPoint]:
        """Slowest first, each faster by at least `spacing`. Only tokens differ from `like`."""
        original = self.milliseconds(self._space.full_subnet)
        front: list[ParetoPoint] = []
        for multiplier in [0, *MULTIPLIERS / original]:
            subnet = self.best(multiplier, like)
            if front and subnet == front[-1].subnet:
                continue
            point = self.point(subnet, float(multiplier))
            if not front or point.milliseconds <= front[-1].milliseconds * (1 - spacing):
                front.append(point)
        return front

    def best(self, multiplier: float, like: Subnet | None = None) -> Subnet:
        """The subnet with the least divergence + `multiplier` x milliseconds."""
        space, table = self._space, self.table
        starts = [space.tokens.index(space.patches(size)) for size in space.sizes]
        totals = np.full(len(space.tokens), np.inf)
        totals[starts] = table.sizes + multiplier * self._ends
        totals[starts] += _barred(space.sizes, like and like.size)
        ways = []
        for at in range(len(space.original.blocks)):
            totals, way = self._through_block(at, totals, multiplier, like)
            ways.append(way)
        state, blocks = int(totals.argmin()), []
        for way in reversed(ways):
            origin, heads, mlp = way[state].tolist()
            blocks.append(BlockConfig(space.tokens[state], heads, mlp))
            state = origin
        return Subnet(space.sizes[starts.index(state)], tuple(reversed(blocks)))

    def _through_block(
        self, at: int, totals: np.ndarray, multiplier: float, subnet: Subnet | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The least total for each count that leaves, and its (state before, heads, MLP width)."""
        space, table, states = self._space, self.table, np.arange(len(totals))
        like = subnet.blocks[at] if subnet else None
        attention = table.heads[at] + multiplier * self._attention[at]
        attention += _barred(space.heads[at], like and like.heads)
        mlp = table.mlps[at] + multiplier * self._mlp[at]
        mlp += _barred(space.mlps[at], like and like.mlp)
        cuts = table.tokens[at] - table.tokens[at][:, None] + multiplier * self._cuts[:, None] + TIE
        cuts[(states[:, None] > states) | (not space.can_cut(at))] = np.inf
        cuts[states, states] = 0
        routes = (totals + attention.min(1))[:, None] + cuts + mlp.min(1)
        origins, kept = routes.argmin(0), routes.min(0)
        heads = np.array(space.heads[at])[attention.argmin(1)[origins]]
        way = np.stack([origins, heads, np.array(space.mlps[at])[mlp.argmin(1)]], axis=1)
        dropped = totals + (np.inf if like and like.heads else table.drops[at])
        way[dropped < kept] = np.outer(states, [1, 0, 0])[dropped < kept]
        return np.minimum(kept, dropped), way


def _barred(choices: list[int] | list[tuple[int, int]], only: object) -> np.ndarray:
    return np.array([0 if only in (None, choice) else np.inf for choice in choices])
