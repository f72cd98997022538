"""Finding where a budget falls on a front, by judging as few of its plans as can be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from vitedge.demands import Demands
from vitedge.progress import log
from vitedge.searching.judges import Estimate
from vitedge.searching.optimiser import Option
from vitedge.searching.plans import Plan

# Trials are in float, and rounding then adds a little to their loss.
SHARE_FOR_TRIALS = 0.93
# One that uses this much of the budget leaves too little to try again for.
NEAR_ENOUGH = 0.8
# Room for the table's error, and for a machine that is not always as quick.
SHARE_OF_LATENCY = 0.95
# Only a first guess, which the judged plans then correct.
HARM_PER_POINT = 0.012
LONGEST_JUMP = 4
MOST_TRIES = 8


@dataclass
class Aim:
    """`judged` gathers every plan that was estimated."""

    demands: Demands
    estimate: Callable[[Plan], Estimate]
    has_time: Callable[[], bool]
    judged: dict[Plan, Estimate] = field(default_factory=dict)

    def along(self, options: Sequence[Option], harm: float = 0, tries: int = MOST_TRIES) -> int:
        """The place of the best option for the budget, or else of the closest.

        The loss grows about as the harm does, which says where to look after `harm`.
        """
        if self.demands.max_drop is None:
            assert self.demands.max_latency is not None
            limit = SHARE_OF_LATENCY * self.demands.max_latency
            fitting = (at for at, option in enumerate(options) if option.milliseconds <= limit)
            return next(fitting, len(options) - 1)
        allowed = SHARE_FOR_TRIALS * self.demands.max_drop
        harm, safe, unsafe = harm or HARM_PER_POINT * allowed, 0, len(options)
        for attempt in range(tries):
            if unsafe - safe == 1 or (attempt and not self.has_time()):
                break
            at = nearest_in_harm(options, harm, range(safe + 1, unsafe))
            bound = self.judge(options[at]).bound
            safe, unsafe = (at, unsafe) if bound <= allowed else (safe, at)
            if NEAR_ENOUGH * allowed <= bound <= allowed:
                return at
            jump = allowed / bound if bound > 0 else LONGEST_JUMP
            harm = options[at].harm * min(max(jump, 1 / LONGEST_JUMP), LONGEST_JUMP)
        return nearest_in_harm(options, harm, range(safe, unsafe))

    def judge(self, option: Option) -> Estimate:
        if option.plan not in self.judged:
            found = self.judged[option.plan] = self.estimate(option.plan)
            log.info(
                "At %.3g ms it loses about %.2f points (at most %.2f).",
                *(option.milliseconds, found.drop, found.bound),
            )
        return self.judged[option.plan]


def nearest_in_harm(options: Sequence[Option], harm: float, among: range | None = None) -> int:
    return min(among or range(len(options)), key=lambda at: abs(options[at].harm - harm))
