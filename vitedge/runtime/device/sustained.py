"""A camera loop under sustained load: from the moment a frame is due to the decision on it."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import Any, Callable, Iterator

import numpy as np

from .board import hottest_celsius
from .memory import resident_bytes
from .timing import MOST_READINGS, BusyPeriod, Clock

MOST_FRAMES = 5_000_000
# The start and the end that are compared are each this share of the run.
END_SHARE = 0.1


@dataclass(frozen=True)
class Load:
    """With no `rate`, each frame arrives as the last is decided."""

    seconds: float
    rate: float | None
    deadline_ms: float | None


class CameraLoop:
    """The camera holds one frame. One that is overwritten before it is taken is dropped.

    A frame's time starts when it is due, so waiting behind a slow frame counts.
    """

    def __init__(
        self,
        decide: Callable[[], object],
        load: Load,
        clock: Clock = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._decide, self._load, self._clock, self._sleep = decide, load, clock, sleep
        self._due = math.ceil(round(load.seconds * load.rate, 6)) if load.rate else MOST_FRAMES
        # Written now, so that filling it does not read as the model's memory growing.
        self._samples = np.full((2, self._due), np.nan, np.float32)
        self._decided = 0
        self._celsius: list[float | None] = []
        self._resident: list[int | None] = []
        self.period = BusyPeriod(0, 0, 0)

    def run(self) -> Iterator[int]:
        """Yield as each second passes."""
        start, frame, seconds = self._clock(), 0, 0
        self._look()
        while frame < self._due and (self._load.rate or self._clock() - start < self._load.seconds):
            frame, arrived = self._take(start, frame)
            taken = self._clock()
            self._decide()
            now = self._clock()
            self._samples[:, self._decided] = (now - arrived) * 1000, (now - taken) * 1000
            self._decided, frame = self._decided + 1, frame + 1
            while now - start >= seconds + 1:
                seconds += 1
                if seconds % math.ceil(self._load.seconds / MOST_READINGS) == 0:
                    self._look()
                yield seconds
        if self._load.rate:
            self._sleep(max(0, start + self._load.seconds - self._clock()))
        self._look()
        self.period = BusyPeriod(start, self._clock(), self._decided)

    def summarise(self) -> dict[str, Any]:
        waits, work = self._samples[:, : self._decided]
        frames = self._due if self._load.rate else self._decided
        deadline, dropped = self._load.deadline_ms, frames - self._decided
        part = max(1, int(len(work) * END_SHARE))
        p50, p90, p99, most = np.percentile(waits, [50, 90, 99, 100]).tolist()
        settled = self._resident[math.ceil((len(self._resident) - 2) * END_SHARE)]
        last = self._resident[-1]
        return {
            "seconds": self.period.end - self.period.start,
            "rate": self._load.rate,
            "deadline_ms": deadline,
            "frames": frames,
            "dropped": dropped,
            "missed": dropped + int((waits > deadline).sum()) if deadline else None,
            "frame_to_decision_ms": {"p50": p50, "p90": p90, "p99": p99, "max": most},
            "slowdown": float(np.median(work[-part:]) / np.median(work[:part])),
            "memory_growth_mb": (last - settled) / 1e6 if last and settled else None,
            "start_temperature_c": self._celsius[0],
            "peak_temperature_c": max(filter(None, self._celsius), default=None),
        }

    def _take(self, start: float, frame: int) -> tuple[int, float]:
        """The newest frame, once there is one, and when it arrived."""
        rate = self._load.rate
        if not rate:
            return frame, self._clock()
        frame = min(max(frame, int((self._clock() - start) * rate)), self._due - 1)
        self._sleep(max(0, start + frame / rate - self._clock()))
        return frame, start + frame / rate

    def _look(self) -> None:
        self._celsius.append(hottest_celsius())
        self._resident.append(resident_bytes())
