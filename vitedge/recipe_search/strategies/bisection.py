"""Finding where a budget falls on a front, by judging as few of its subnets as can be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from vitedge.recipe_search.accuracy.estimator import Estimate
from vitedge.recipe_search.pareto import ParetoPoint
from vitedge.recipe_search.space import Subnet
from vitedge.support.constraints import Constraints
from vitedge.support.progress import log

# Trials are in float, and rounding then adds a little to their loss.
SHARE_FOR_TRIALS = 0.93
# One that uses this much of the budget leaves too little to try again for.
NEAR_ENOUGH = 0.8
# Room for the latency model's error, and for a machine that is not always as quick.
SHARE_OF_LATENCY = 0.95
# Only a first guess, which the judged subnets then correct.
DIVERGENCE_PER_POINT = 0.012
LONGEST_JUMP = 4
MAX_TRIES = 8


@dataclass
class BudgetBisection:
    """`floor` is the bound at no divergence. `judged` gathers every subnet that was estimated."""

    constraints: Constraints
    estimate: Callable[[Subnet], Estimate]
    has_time: Callable[[], bool]
    floor: float = 0
    judged: dict[Subnet, Estimate] = field(default_factory=dict)

    def along(
        self, front: Sequence[ParetoPoint], divergence: float = 0, tries: int = MAX_TRIES
    ) -> int:
        """The place of the best point for the budget, or else of the closest.

        The loss grows about as the divergence does, which says where to look after `divergence`.
        """
        if self.constraints.max_drop is None:
            assert self.constraints.max_latency is not None
            limit = SHARE_OF_LATENCY * self.constraints.max_latency
            fitting = (at for at, point in enumerate(front) if point.milliseconds <= limit)
            return next(fitting, len(front) - 1)
        allowed = SHARE_FOR_TRIALS * self.constraints.max_drop
        room, safe, unsafe = max(allowed - self.floor, 0), 0, len(front)
        divergence = divergence or DIVERGENCE_PER_POINT * room
        for attempt in range(tries):
            if unsafe - safe == 1 or (attempt and not self.has_time()):
                break
            at = nearest_divergence(front, divergence, range(safe + 1, unsafe))
            bound = self.judge(front[at]).bound
            safe, unsafe = (at, unsafe) if bound <= allowed else (safe, at)
            if self.floor + NEAR_ENOUGH * room <= bound <= allowed:
                return at
            jump = room / (bound - self.floor) if bound > self.floor else LONGEST_JUMP
            divergence = front[at].divergence * min(max(jump, 1 / LONGEST_JUMP), LONGEST_JUMP)
        return nearest_divergence(front, divergence, range(safe, unsafe))

    def judge(self, point: ParetoPoint) -> Estimate:
        if point.subnet not in self.judged:
            found = self.judged[point.subnet] = self.estimate(point.subnet)
            log.info(
                "At %.3g ms it loses about %.2f points (at most %.2f).",
                *(point.milliseconds, found.drop, found.bound),
            )
        return self.judged[point.subnet]


def nearest_divergence(
    front: Sequence[ParetoPoint], divergence: float, among: range | None = None
) -> int:
    return min(among or range(len(front)), key=lambda at: abs(front[at].divergence - divergence))
