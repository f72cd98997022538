"""The order in which each block's heads and MLP units go, and what each step costs."""

from dataclasses import dataclass

from torch import Tensor, nn

from vitedge.calibrate.statistics import Covariance
from vitedge.passes.surgery import Elimination
from vitedge.progress import track
from vitedge.searching.plans import Space, mlp_step


@dataclass(frozen=True)
class Ranking:
    """`costs` has an entry for each of the space's choices. Only their ratios mean anything."""

    order: list[int]
    costs: list[float]


@dataclass(frozen=True)
class Rankings:
    heads: list[Ranking]
    mlps: list[Ranking]


def rank(
    space: Space, readers: list[nn.Linear], covariances: list[Covariance], importances: list[Tensor]
) -> Rankings:
    """`readers` are each block's projection, and then each block's second MLP layer."""
    found, depth = [], len(space.whole.blocks)
    for at, choices in enumerate(track([*space.heads, *space.mlps], "Ordering heads and units")):
        group = readers[at].in_features // choices[0]
        step = 1 if at < depth else mlp_step(space.whole)
        layer = Elimination(readers[at], covariances[at], importances[at], 0, group, step)
        costs = [0.0]
        for _ in choices[1:]:
            layer.remove(at_most=step)
            costs.append(layer.lost)
        found.append(Ranking(layer.removed, costs))
    return Rankings(found[:depth], found[depth:])
