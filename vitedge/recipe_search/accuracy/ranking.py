"""The order in which each block's heads and MLP units go, by OBS, and what they and ranks cost."""

from dataclasses import dataclass

from torch import Tensor, nn

from vitedge.calibrate.statistics import Covariance
from vitedge.passes.pruning.factoring import Place
from vitedge.passes.pruning.obs import ObsPruner
from vitedge.recipe_search.space import SearchSpace, mlp_step
from vitedge.support.progress import track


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
    for at, choices in enumerate(track([*space.heads, *space.mlps], "Ordering heads and units")):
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
