"""The plans that do least harm for their latency.

At a given price of time, the best plan is a shortest path: blocks are the stages, and token counts
the states. Sweeping the price gives the front.
"""

from dataclasses import dataclass

import numpy as np

from vitedge.searching.harm import Harm
from vitedge.searching.latency import LatencyTable, attention_work, cut_work, ends_work, mlp_work
from vitedge.searching.plans import Plan, Slot

# The harm that is worth the whole model's time runs between these.
PRICES = np.geomspace(1e-4, 1e4, 800)
PARTS = "embed", "head", "query", "key", "value", "proj", "fc1", "fc2"
# Neighbours on a front differ in latency by at least these shares.
COARSE, FINE = 0.08, 0.015
# Of plans that tie, the one that changes less wins.
TIE = 1e-12


@dataclass(frozen=True)
class Option:
    """`price` is the harm that a millisecond is worth, at this point of the front."""

    plan: Plan
    milliseconds: float
    harm: float
    price: float


class Optimiser:
    def __init__(self, harm: Harm, table: LatencyTable, in_int8: bool) -> None:
        self.harm, self.table, self.in_int8 = harm, table, in_int8
        self._space = space = harm.space
        whole, parts, prices = space.whole, PARTS * in_int8, table.prices
        counts = [whole.prefix_tokens + count for count in space.tokens]
        ends = (whole.model_copy(update={"image_size": size}) for size in space.sizes)
        self._ends = np.array([ends_work(shape, parts) for shape in ends]) @ prices
        self._cuts = np.array([cut_work(count) for count in counts]) @ prices
        self._attention, self._mlp = [], []
        for at, block in enumerate(whole.blocks):
            wanted = None if space.can_cut(at) else whole.last_tokens
            inner = [heads * block.head_width for heads in space.heads[at]]
            attention = [
                [attention_work(whole.width, each, n, wanted or n, parts) for each in inner]
                for n in counts
            ]
            mlp = [
                [mlp_work(whole.width, each, wanted or n, parts) for each in space.mlps[at]]
                for n in counts
            ]
            self._attention.append(np.array(attention) @ prices)
            self._mlp.append(np.array(mlp) @ prices)

    def milliseconds(self, plan: Plan) -> float:
        shape = self._space.structure(plan)
        return self.table.of(shape, shape.linear_names() * self.in_int8)

    def option(self, plan: Plan, price: float = 0) -> Option:
        return Option(plan, self.milliseconds(plan), self.harm.of(plan), price)

    def front(self, spacing: float, like: Plan | None = None) -> list[Option]:
        """Slowest first, each faster by at least `spacing`. Only tokens differ from `like`."""
        whole = self.milliseconds(self._space.untouched)
        options: list[Option] = []
        for price in [0, *PRICES / whole]:
            plan = self.best(price, like)
            if options and plan == options[-1].plan:
                continue
            option = self.option(plan, float(price))
            if not options or option.milliseconds <= options[-1].milliseconds * (1 - spacing):
                options.append(option)
        return options

    def best(self, price: float, like: Plan | None = None) -> Plan:
        """The plan with the least harm + `price` x milliseconds."""
        space, harm = self._space, self.harm
        starts = [space.tokens.index(space.patches(size)) for size in space.sizes]
        totals = np.full(len(space.tokens), np.inf)
        totals[starts] = harm.sizes + price * self._ends + _barred(space.sizes, like and like.size)
        ways = []
        for at in range(len(space.whole.blocks)):
            totals, way = self._through_block(at, totals, price, like.slots[at] if like else None)
            ways.append(way)
        state, slots = int(totals.argmin()), []
        for way in reversed(ways):
            origin, heads, mlp = way[state].tolist()
            slots.append(Slot(space.tokens[state], heads, mlp))
            state = origin
        return Plan(space.sizes[starts.index(state)], tuple(reversed(slots)))

    def _through_block(
        self, at: int, totals: np.ndarray, price: float, like: Slot | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The least total for each count that leaves, and its (state before, heads, MLP width)."""
        space, harm, states = self._space, self.harm, np.arange(len(totals))
        attention = harm.heads[at] + price * self._attention[at]
        attention += _barred(space.heads[at], like and like.heads)
        mlp = harm.mlps[at] + price * self._mlp[at] + _barred(space.mlps[at], like and like.mlp)
        cuts = harm.tokens[at] - harm.tokens[at][:, None] + price * self._cuts[:, None] + TIE
        cuts[(states[:, None] > states) | (not space.can_cut(at))] = np.inf
        cuts[states, states] = 0
        routes = (totals + attention.min(1))[:, None] + cuts + mlp.min(1)
        origins, kept = routes.argmin(0), routes.min(0)
        heads = np.array(space.heads[at])[attention.argmin(1)[origins]]
        way = np.stack([origins, heads, np.array(space.mlps[at])[mlp.argmin(1)]], axis=1)
        dropped = totals + (np.inf if like and like.heads else harm.drops[at])
        way[dropped < kept] = np.outer(states, [1, 0, 0])[dropped < kept]
        return np.minimum(kept, dropped), way


def _barred(choices: list[int] | list[tuple[int, int]], only: object) -> np.ndarray:
    return np.array([0 if only in (None, choice) else np.inf for choice in choices])
