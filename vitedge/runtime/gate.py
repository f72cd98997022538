"""Pass or reject: the decision on a line where one class is the good part."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Gate:
    """A part passes if the log-odds of `ok_class`, output `index`, are above `threshold`.

    The threshold was set to let through at most `max_escape` of the defects, a share of 1.
    """

    ok_class: str
    index: int
    max_escape: float
    threshold: float

    def passes(self, logits: np.ndarray) -> bool:
        return bool(log_odds(logits, self.index) > self.threshold)


def log_odds(logits: np.ndarray, index: int) -> np.ndarray:
    """Of one class against all others. Unlike a probability, they do not saturate near 1."""
    others = np.logaddexp.reduce(np.delete(logits, index, axis=-1), axis=-1)
    odds: np.ndarray = logits[..., index] - others
    return odds
