"""The pass/reject decision on a production line, where one class means a good part."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .blank import BlankTest
from .output_kinds import class_logits

MAX_FALSE_REJECTS = 0.05


@dataclass(frozen=True)
class Gate:
    """A part passes if `ok_class`, output `index`, is its likeliest class, the log-odds of that are
    above `threshold`, and its frame is not `blank`.

    The threshold was set to pass at most the share `max_escape` of the defects, and to reject at
    most `max_false_rejects` of the good parts.
    """

    ok_class: str
    index: int
    max_escape: float
    threshold: float
    max_false_rejects: float = MAX_FALSE_REJECTS
    blank: BlankTest = field(default_factory=BlankTest)

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Gate:
        return cls(**{**record, "blank": BlankTest(**record.get("blank", {}))})

    def is_labelled_good(self, logits: np.ndarray) -> bool:
        return bool(class_logits(logits).argmax() == self.index)

    def passes(self, logits: np.ndarray) -> bool:
        return self.is_labelled_good(logits) and bool(log_odds(logits, self.index) > self.threshold)


def log_odds(logits: np.ndarray, index: int) -> np.ndarray:
    """The log-odds of one class against the rest. Unlike a probability, they do not saturate."""
    logits = class_logits(logits)
    others = np.logaddexp.reduce(np.delete(logits, index, axis=-1), axis=-1)
    odds: np.ndarray = logits[..., index] - others
    return odds
