"""How far a timing can be trusted: its intervals, and whether the machine was busy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import t as student_t

from vitedge.outputs.figures import CONFIDENCE, Interval

RESAMPLES, MAX_ROUNDS = 1000, 500
# Of the cores, in use by other programs.
BUSY_SHARE = 0.2
# Each end of a speed-up's interval is this many times from it, or more, in an unsteady timing.
UNSTEADY = 1.15


@dataclass(frozen=True)
class Samples:
    """A model's milliseconds, `per_turn` from each round. It is judged by their median, or mean."""

    milliseconds: np.ndarray
    per_turn: int
    by_mean: bool = False

    @property
    def typical(self) -> float:
        return float((np.mean if self.by_mean else np.median)(self.milliseconds))

    @property
    def rounds(self) -> int:
        return min(len(self.milliseconds) // self.per_turn, MAX_ROUNDS)

    def resampled(self) -> np.ndarray:
        """The log of `typical` in each of the same draws for every model of a timing."""
        turns = self.milliseconds[: len(self.milliseconds) // self.per_turn * self.per_turn]
        turns = turns.reshape(-1, self.per_turn)
        drawn = np.random.default_rng(0).integers(len(turns), size=(RESAMPLES, self.rounds))
        samples = turns[drawn].reshape(RESAMPLES, -1)
        return np.asarray(np.log((np.mean if self.by_mean else np.median)(samples, axis=1)))


def speedup(before: Samples, after: Samples) -> tuple[float, Interval | None]:
    """The interval is a block bootstrap (Künsch, 1989) of whole rounds, as their runs are alike."""
    ratio = before.typical / after.typical
    if before is after:
        return ratio, (ratio, ratio)
    if after.rounds < 2:
        return ratio, None
    return ratio, _around(ratio, before.resampled() - after.resampled(), after.rounds)


def latency_interval(samples: Samples) -> Interval | None:
    if samples.rounds < 2:
        return None
    return _around(samples.typical, samples.resampled(), samples.rounds)


def differ(one: Interval | None, other: Interval | None) -> bool:
    """Without intervals, as in older results, the figures are taken as they are."""
    return not (one and other) or one[1] < other[0] or other[1] < one[0]


def timing_warnings(others_share: float | None, intervals: Sequence[Interval | None]) -> list[str]:
    if others_share is not None and others_share > BUSY_SHARE:
        return [
            f"The machine was busy: other programs used {others_share:.0%} of its CPU during the "
            "timing. The times are likely too long, and the speed-ups less sure. Close them, "
            "and time it again with `vitedge benchmark`."
        ]
    reach = max((math.sqrt(high / low) for low, high in filter(None, intervals)), default=1)
    if reach < UNSTEADY:
        return []
    return [
        f"The timing was unsteady, as on a busy machine: a speed-up may be {reach - 1:.0%} off. "
        "Time it again with `vitedge benchmark` and more --runs, or on a quieter machine."
    ]


def _around(value: float, logs: np.ndarray, rounds: int) -> Interval:
    margin = float(student_t.ppf((1 + CONFIDENCE) / 2, rounds - 1) * logs.std())
    return value * math.exp(-margin), value * math.exp(margin)
