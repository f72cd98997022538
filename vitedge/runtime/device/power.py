"""Sampling power while a model runs: tegrastats on a Jetson, nvidia-smi on other GPUs."""

from __future__ import annotations

import os
import re
import subprocess
import threading
import time
from array import array
from statistics import mean
from typing import Any, Callable

from ..machine import is_jetson
from .board import find_program
from .tegrastats import Reading, parse_tegrastats
from .timing import MOST_READINGS, BusyPeriod

INTERVAL_MS = 100
CARD_RAIL = "GPU card"


def parse_nvidia_smi(line: str) -> Reading:
    """Watts, degrees and MHz. What a card does not report reads [N/A]."""
    fields = re.fullmatch(r"([\d.]+), ([\d.]+), ([\d.]+)", line.strip())
    if not fields:
        return Reading({}, ())
    watts, celsius, mhz = map(float, fields.groups())
    return Reading({CARD_RAIL: watts}, (CARD_RAIL,), celsius, mhz)


def find_meter(on_gpu: bool, seconds: float) -> Meter | None:
    interval = max(INTERVAL_MS, round(1000 * seconds / MOST_READINGS))
    tegrastats, smi = find_program("tegrastats"), find_program("nvidia-smi")
    if tegrastats:
        return Meter([tegrastats, "--interval", str(interval)], parse_tegrastats)
    # A Jetson's nvidia-smi knows nothing of power.
    if not smi or not on_gpu or is_jetson():
        return None
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"
    query = "--query-gpu=power.draw,temperature.gpu,clocks.sm"
    flags = [f"--id={card}", query, "--format=csv,noheader,nounits", f"--loop-ms={interval}"]
    return Meter([smi, *flags], parse_nvidia_smi)


class Meter:
    """Samples for as long as it is entered."""

    def __init__(self, command: list[str], parse: Callable[[str], Reading]) -> None:
        self._command, self._parse = command, parse
        self._rails: tuple[str, ...] = ()
        self._samples = array("d")

    def __enter__(self) -> Meter:
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
            errors="replace",
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        return self

    def __exit__(self, *_: object) -> None:
        # `tegrastats --stop` would also end other people's.
        self._process.kill()
        self._process.wait()
        self._reader.join(timeout=1)

    def summarise(self, period: BusyPeriod, batch_size: int) -> dict[str, Any] | None:
        """None if no rail was read in that time."""
        rows = zip(*[iter(self._samples[:])] * 4)
        inside = [row[1:] for row in rows if period.start <= row[0] <= period.end]
        if not inside or not period.runs:
            return None
        watts, celsius, mhz = zip(*inside)
        joules = mean(watts) * (period.end - period.start)
        return {
            "watts": mean(watts),
            "millijoules_per_image": 1000 * joules / (period.runs * batch_size),
            "rails": list(self._rails),
            "samples": len(inside),
            "peak_temperature_c": max(celsius) or None,
            "gpu_mhz": mean(mhz) or None,
        }

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for reading in map(self._parse, lines):
                if reading.total_rails:
                    self._rails = reading.total_rails
                    watts = sum(reading.watts[rail] for rail in reading.total_rails)
                    # Stamped on arrival: tegrastats gives whole seconds at best.
                    now = time.perf_counter()
                    self._samples.extend([now, watts, reading.celsius or 0, reading.gpu_mhz or 0])
