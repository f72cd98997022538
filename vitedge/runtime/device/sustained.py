"""A simulated camera loop, timed from each frame's arrival to its prediction."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import Any, Callable, Iterator

import numpy as np

from .memory import resident_bytes
from .system_info import hottest_celsius
from .timing import MAX_SENSOR_READINGS, BusyPeriod, Clock

MAX_FRAMES = 5_000_000
# The slowdown compares this fraction at the end of the run with the same at its start.
END_FRACTION = 0.1


@dataclass(frozen=True)
class Load:
    """`rate` is in frames a second. Without it, a frame arrives as soon as the last is done."""

    seconds: float
    rate: float | None
    deadline_ms: float | None


class CameraLoop:
    """The camera holds one frame. One that is overwritten before it is taken is dropped.

    A frame's time starts when it arrives, so waiting behind a slow frame counts.
    """

    def __init__(
        self,
        predict: Callable[[], object],
        load: Load,
        clock: Clock = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._predict, self._load, self._clock, self._sleep = predict, load, clock, sleep
        frames = load.seconds * load.rate if load.rate else MAX_FRAMES
        self._max_frames = math.ceil(round(frames, 6))
        # Filled now, so that recording samples does not look like the model's memory growing.
        self._samples = np.full((2, self._max_frames), np.nan, np.float32)
        self._processed = 0
        self._celsius: list[float | None] = []
        self._resident: list[int | None] = []
        self.period = BusyPeriod(0, 0, 0)

    def run(self) -> Iterator[int]:
        """Yield as each second passes."""
        rate = self._load.rate
        start, frame, seconds = self._clock(), 0, 0
        self._read_sensors()
        while frame < self._max_frames and (rate or self._clock() - start < self._load.seconds):
            frame, arrived = self._next_frame(start, frame)
            taken = self._clock()
            self._predict()
            now = self._clock()
            self._samples[:, self._processed] = (now - arrived) * 1000, (now - taken) * 1000
            self._processed, frame = self._processed + 1, frame + 1
            while now - start >= seconds + 1:
                seconds += 1
                if seconds % math.ceil(self._load.seconds / MAX_SENSOR_READINGS) == 0:
                    self._read_sensors()
                yield seconds
        if rate:
            self._sleep(max(0, start + self._load.seconds - self._clock()))
        self._read_sensors()
        self.period = BusyPeriod(start, self._clock(), self._processed)

    def summarise(self) -> dict[str, Any]:
        latencies, compute_times = self._samples[:, : self._processed]
        frames = self._max_frames if self._load.rate else self._processed
        deadline, dropped = self._load.deadline_ms, frames - self._processed
        window = max(1, int(len(compute_times) * END_FRACTION))
        p50, p90, p99, slowest = np.percentile(latencies, [50, 90, 99, 100]).tolist()
        settled = self._resident[math.ceil((len(self._resident) - 2) * END_FRACTION)]
        last = self._resident[-1]
        return {
            "seconds": self.period.end - self.period.start,
            "rate": self._load.rate,
            "deadline_ms": deadline,
            "frames": frames,
            "dropped": dropped,
            "missed": dropped + int((latencies > deadline).sum()) if deadline else None,
            "frame_to_decision_ms": {"p50": p50, "p90": p90, "p99": p99, "max": slowest},
            "slowdown": float(
                np.median(compute_times[-window:]) / np.median(compute_times[:window])
            ),
            "memory_growth_mb": (last - settled) / 1e6 if last and settled else None,
            "start_temperature_c": self._celsius[0],
            "peak_temperature_c": max(filter(None, self._celsius), default=None),
        }

    def _next_frame(self, start: float, frame: int) -> tuple[int, float]:
        """Wait for a frame. Return the newest one's number, and when it arrived."""
        rate = self._load.rate
        if not rate:
            return frame, self._clock()
        frame = min(max(frame, int((self._clock() - start) * rate)), self._max_frames - 1)
        self._sleep(max(0, start + frame / rate - self._clock()))
        return frame, start + frame / rate

    def _read_sensors(self) -> None:
        self._celsius.append(hottest_celsius())
        self._resident.append(resident_bytes())
