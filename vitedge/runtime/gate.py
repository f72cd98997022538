"""The pass/reject decision on a production line, where one class means a good part."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .output_kinds import class_logits


@dataclass(frozen=True)
class Gate:
    """A part passes if the log-odds of `ok_class`, output `index`, are above `threshold`.

    The threshold was set to let through at most the fraction `max_escape` of the defects.
    """

    ok_class: str
    index: int
    max_escape: float
    threshold: float

    def passes(self, logits: np.ndarray) -> bool:
        return bool(log_odds(logits, self.index) > self.threshold)


def log_odds(logits: np.ndarray, index: int) -> np.ndarray:
    """The log-odds of one class against the rest. Unlike a probability, they do not saturate."""
    logits = class_logits(logits)
    others = np.logaddexp.reduce(np.delete(logits, index, axis=-1), axis=-1)
    odds: np.ndarray = logits[..., index] - others
    return odds
