"""Sharing a time budget among the stages of a search."""

import time
from dataclasses import dataclass, field


@dataclass
class Clock:
    """Set aside for what follows the search: `kept` seconds, and `each` for each of `scoring`."""

    seconds: float
    kept: float = 0
    scoring: int = 0
    each: float = 0
    started: float = field(default_factory=time.monotonic)

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return self.seconds - self.kept - self.scoring * self.each - self.spent


def affordable(seconds: float, each: float, least: int, most: int) -> int:
    return min(max(int(seconds / each), least), most)
