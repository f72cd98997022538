"""How many images each stage of a search gets, from the time and the images that there are."""

from dataclasses import dataclass

from vitedge.searching.clock import affordable
from vitedge.searching.harm import first_trials
from vitedge.searching.plans import Space

# Costs are in passes of the whole model over one image, in float32 or as a trial runs it.
RANKING_COST = 3.2
TRIAL_COST = 0.45
JUDGING_COST = 3.5
BUILD_COST = 5.0
# The shares of the time.
RANKING, SURVEY, JUDGING, BUILD = 0.06, 0.10, 0.40, 0.10


@dataclass(frozen=True)
class Pace:
    """Seconds for one image through the whole model."""

    in_float: float
    in_trial: float


@dataclass(frozen=True)
class Effort:
    ranking: int
    survey: int
    judging: int
    calibration: int


def effort_for(seconds: float, pace: Pace, space: Space) -> Effort:
    trials = max(len(first_trials(space)), 1) * TRIAL_COST * pace.in_trial
    return Effort(
        ranking=affordable(RANKING * seconds, RANKING_COST * pace.in_float, 16, 192),
        survey=affordable(SURVEY * seconds, trials, 4, 96),
        judging=affordable(JUDGING * seconds, JUDGING_COST * pace.in_trial, 48, 3000),
        calibration=affordable(BUILD * seconds, BUILD_COST * pace.in_float, 32, 96),
    )
