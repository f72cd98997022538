"""What each choice costs, as KL divergence from the original. A plan's harm is their sum.

Each choice is first tried alone. As choices interact, they are then tried again around a good plan.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from vitedge.searching.plans import Plan, Space, nearest
from vitedge.searching.ranking import Rankings

# Given a centre and plans near it: each plan's added divergence (plans, images).
Measure = Callable[[Plan, Sequence[Plan]], np.ndarray]
TRIED_TOKEN_SHARES = 0.7, 0.4, 0.15
TRIED_WIDTH_SHARE = 0.75
NEAR_SHARE = 0.78
LEAST_HARM = 1e-6
# How far a first figure, and a second one, may be off, as shares of themselves.
FIRST_DOUBT, SECOND_DOUBT = 0.4, 0.15


@dataclass(frozen=True)
class Harm:
    """Rows are blocks, and columns follow the space's lists.

    A cut costs `tokens` at the count that leaves, less `tokens` at the count that enters.
    """

    space: Space
    sizes: np.ndarray
    drops: np.ndarray
    tokens: list[np.ndarray]
    heads: list[np.ndarray]
    mlps: list[np.ndarray]

    def of(self, plan: Plan) -> float:
        dropped = [not slot.heads for slot in plan.slots]
        apart = self.sizes[self.space.sizes.index(plan.size)] + self.drops[dropped].sum()
        return float(apart + self.parts(plan).sum())

    def parts(self, plan: Plan) -> np.ndarray:
        """(tokens | heads | MLP, block)."""
        space, found = self.space, np.zeros((3, len(plan.slots)))
        for at, (slot, flow) in enumerate(zip(plan.slots, space.flows(plan), strict=True)):
            if slot.heads:
                before, after = (self.tokens[at][space.tokens.index(count)] for count in flow)
                heads = self.heads[at][space.heads[at].index(slot.heads)]
                found[:, at] = after - before, heads, self.mlps[at][space.mlps[at].index(slot.mlp)]
        return found


def first_trials(space: Space) -> list[Plan]:
    whole, plans = space.untouched, [space.at_size(size) for size in space.sizes[1:]]
    for at in range(len(whole.slots)):
        plans += [whole.changed(at, tokens=count) for count in _tried_tokens(space, at)]
        plans += [whole.changed(at, heads=_tried(space.heads[at]))]
        plans += [whole.changed(at, mlp=_tried(space.mlps[at]))]
        plans += [whole.changed(at, heads=0, mlp=0)] * space.can_drop(at)
    return [plan for plan in dict.fromkeys(plans) if plan != whole]


def survey(space: Space, rankings: Rankings, measure: Measure) -> Harm:
    whole, plans = space.untouched, first_trials(space)
    found = dict(zip(plans, measure(whole, plans).mean(1).clip(min=LEAST_HARM), strict=True))
    found[whole] = 0

    def scaled(costs: list[float], choices: list[int], plan: Plan) -> np.ndarray:
        """The ranking gives the curve's shape, and the trial its height."""
        curve = np.array(costs) + 1e-30 * np.arange(len(costs))
        return np.asarray(
            curve * (found[plan] and found[plan] / curve[choices.index(_tried(choices))])
        )

    tokens, heads, mlps = [], [], []
    for at in range(len(whole.slots)):
        tried = {n: found[whole.changed(at, tokens=n)] for n in _tried_tokens(space, at)}
        tokens.append(_token_curve(space, tried))
        plan = whole.changed(at, heads=_tried(space.heads[at]))
        heads.append(scaled(rankings.heads[at].costs, space.heads[at], plan))
        plan = whole.changed(at, mlp=_tried(space.mlps[at]))
        mlps.append(scaled(rankings.mlps[at].costs, space.mlps[at], plan))
    sizes = [found[space.at_size(size)] for size in space.sizes]
    drops = [found.get(whole.changed(at, heads=0, mlp=0), np.inf) for at in range(len(tokens))]
    return Harm(space, np.array(sizes), np.array(drops), tokens, heads, mlps)


def neighbours(space: Space, centre: Plan) -> list[Plan]:
    """One step further in each way."""
    plans = []
    for at, slot in enumerate(centre.slots):
        if slot.heads:
            tokens = nearest(space.tokens, NEAR_SHARE * slot.tokens)
            plans += [centre.changed(at, tokens=tokens)] * space.can_cut(at)
            plans += [centre.changed(at, heads=nearest(space.heads[at], NEAR_SHARE * slot.heads))]
            plans += [centre.changed(at, mlp=nearest(space.mlps[at], NEAR_SHARE * slot.mlp))]
    return [plan for plan in dict.fromkeys(plans) if plan != centre]


def refine(harm: Harm, centre: Plan, measure: Measure) -> Harm:
    """Rescale each curve to fit the trials around `centre`, as far as their noise allows."""
    if not (plans := neighbours(harm.space, centre)):
        return harm
    added = measure(centre, plans)
    expected = np.stack([(harm.parts(plan) - harm.parts(centre)).ravel() for plan in plans])
    noise = added.std(1) / added.shape[1] ** 0.5
    noise = np.hypot(noise, SECOND_DOUBT * abs(expected).sum(1)) + LEAST_HARM
    # What all share says nothing of which to prefer, and must not count against the first figures.
    common = max(float(np.median(added.mean(1) / (abs(expected.sum(1)) + LEAST_HARM))), 1)
    count = expected.shape[1]
    rows = np.concatenate([expected / noise[:, None], np.eye(count) / FIRST_DOUBT])
    wanted = np.concatenate([added.mean(1) / common / noise, np.ones(count) / FIRST_DOUBT])
    factors = nnls(rows, wanted)[0].clip(min=1 - 2 * FIRST_DOUBT).reshape(3, -1)
    tokens, heads, mlps = (
        [curve * factor for curve, factor in zip(curves, row, strict=True)]
        for curves, row in zip((harm.tokens, harm.heads, harm.mlps), factors, strict=True)
    )
    return replace(harm, tokens=tokens, heads=heads, mlps=mlps)


def _tried(choices: list[int]) -> int:
    return nearest(choices[1:] or choices, TRIED_WIDTH_SHARE * choices[0])


def _tried_tokens(space: Space, index: int) -> list[int]:
    if not space.can_cut(index) or len(space.tokens) == 1:
        return []
    counts = {nearest(space.tokens[1:], share * space.tokens[0]) for share in TRIED_TOKEN_SHARES}
    return sorted(counts, reverse=True)


def _token_curve(space: Space, tried: dict[int, float]) -> np.ndarray:
    """A power law between the trials, in log(whole / count), and its square beyond them."""
    if not tried:
        return np.zeros(len(space.tokens))
    depths, known = (
        np.log(np.log(space.tokens[0] / np.array(counts)))
        for counts in (space.tokens[1:], [*tried])
    )
    inside = np.interp(depths, known, np.log(np.maximum.accumulate([*tried.values()])))
    return np.concatenate([[0], np.exp(inside + 2 * (depths - depths.clip(known[0], known[-1])))])
