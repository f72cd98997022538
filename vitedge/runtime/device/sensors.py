"""What a running model takes: resident memory and CPU on Linux, and power.

Power comes from tegrastats on a Jetson, and from nvidia-smi on other GPUs.
"""

from __future__ import annotations

import os
import re
import subprocess
import threading
import time
from array import array
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any, Callable

from ..backends import load_backend
from ..deployable import Deployable
from ..engines import find_engine
from ..machine import call_in_subprocess, is_jetson
from .system_info import find_program, is_real_temperature, read_system_file

REPORT_PREFIX = "peak bytes: "
# Of the columns of /proc/stat. Those after `COUNTED` repeat earlier ones.
IDLE, WAITING_FOR_DISK, COUNTED = 3, 4, 8
INTERVAL_MS = 100
CARD_RAIL = "GPU card"
# A Jetson's total power is the sum of the first of these sets that it has. That includes the rest.
TOTAL_RAILS = (
    ("VIN",),
    ("VDD_IN",),
    ("POM_5V_IN",),
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),
)
# RAM and SWAP look alike, but end in a unit of their own. Only the first figure is current.
_RAIL = re.compile(r"(?<!\S)([A-Z]\w*) (\d+)(?:mW)?(?:/\d+(?:mW)?)+(?!\S)")
_SENSOR = re.compile(r"(?<!\S)(\w+)@(-?\d+(?:\.\d+)?)C")
_GPU_CLOCK = re.compile(r"GR3D_FREQ (?:\d+%)?@\[?(\d+)")
# Sensors are read less often in a long run, as the stored readings would look like a memory leak.
MAX_SENSOR_READINGS = 3600


@dataclass(frozen=True)
class BusyPeriod:
    """A time in which a model ran without pause, on `time.perf_counter`."""

    start: float
    end: float
    runs: int


def peak_memory_bytes() -> int | None:
    """This process's highest resident size. getrusage would include the parent's."""
    return _status_bytes("VmHWM")


def resident_bytes() -> int | None:
    return _status_bytes("VmRSS")


def model_peak_bytes(
    engine: str, model: dict[str, Any], threads: int, batch_size: int
) -> int | None:
    """The peak resident bytes of a new process that only loads and runs this model."""
    _, output = call_in_subprocess(_run_and_report, engine, model, threads, batch_size)
    match = re.search(REPORT_PREFIX + r"(\d+)", output)
    return int(match.group(1)) if match else None


def _run_and_report(engine: str, model: dict[str, Any], threads: int, batch_size: int) -> None:
    backend, parts = load_backend(find_engine(engine)), Deployable.from_record(model).parts
    runners = [backend.open(part, threads, batch_size) for part in parts]
    for runner in runners:
        for _ in range(3 if runner.stays_loaded else 1):
            runner(runner.sample_input(batch_size))
    print(f"{REPORT_PREFIX}{peak_memory_bytes() if runner.stays_loaded else _peak_of_children()}")


def _peak_of_children() -> int:
    import resource  # Windows lacks it

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024


def _status_bytes(field: str) -> int | None:
    match = re.search(field + r":\s+(\d+) kB", read_system_file(Path("/proc/self/status")))
    return int(match.group(1)) * 1024 if match else None


def cpu_seconds() -> list[float] | None:
    """The seconds so far of the cores that this process may use: others' work, and all time."""
    rows = [line.split() for line in read_system_file(Path("/proc/stat")).splitlines()]
    if not rows or not hasattr(os, "sched_getaffinity"):
        return None
    names = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    ticks = [list(map(int, row[1 : COUNTED + 1])) for row in rows if row and row[0] in names]
    whole = sum(map(sum, ticks)) / os.sysconf("SC_CLK_TCK")
    idle = sum(row[IDLE] + row[WAITING_FOR_DISK] for row in ticks) / os.sysconf("SC_CLK_TCK")
    return [whole - idle - sum(os.times()[:4]), whole]


@dataclass(frozen=True)
class Reading:
    """`watts` holds each rail, and `total_rails` names those that add up to the whole."""

    watts: dict[str, float]
    total_rails: tuple[str, ...]
    celsius: float | None = None
    gpu_mhz: float | None = None


def parse_tegrastats(line: str) -> Reading:
    """One line of its output, from JetPack 4 to 7."""
    watts = {name: int(now) / 1000 for name, now in _RAIL.findall(line) if name != "NC"}
    sensors = [(name, float(value)) for name, value in _SENSOR.findall(line)]
    clock = _GPU_CLOCK.search(line)
    return Reading(
        watts,
        next((rails for rails in TOTAL_RAILS if set(rails) <= set(watts)), ()),
        max((value for name, value in sensors if is_real_temperature(name, value)), default=None),
        float(clock.group(1)) if clock else None,
    )


def parse_nvidia_smi(line: str) -> Reading:
    """Watts, degrees and MHz. What a card does not report reads [N/A]."""
    fields = re.fullmatch(r"([\d.]+), ([\d.]+), ([\d.]+)", line.strip())
    if not fields:
        return Reading({}, ())
    watts, celsius, mhz = map(float, fields.groups())
    return Reading({CARD_RAIL: watts}, (CARD_RAIL,), celsius, mhz)


def find_power_meter(on_gpu: bool, seconds: float) -> PowerMeter | None:
    interval = max(INTERVAL_MS, round(1000 * seconds / MAX_SENSOR_READINGS))
    tegrastats, smi = find_program("tegrastats"), find_program("nvidia-smi")
    if tegrastats:
        return PowerMeter([tegrastats, "--interval", str(interval)], parse_tegrastats)
    # A Jetson's nvidia-smi does not report power.
    if not smi or not on_gpu or is_jetson():
        return None
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"
    query = "--query-gpu=power.draw,temperature.gpu,clocks.sm"
    flags = [f"--id={card}", query, "--format=csv,noheader,nounits", f"--loop-ms={interval}"]
    return PowerMeter([smi, *flags], parse_nvidia_smi)


class PowerMeter:
    """Runs `command` and records its readings for the length of a `with` block."""

    def __init__(self, command: list[str], parse: Callable[[str], Reading]) -> None:
        self._command, self._parse = command, parse
        self._rails: tuple[str, ...] = ()
        self._samples = array("d")  # four values a reading: time, watts, degrees and MHz

    def __enter__(self) -> PowerMeter:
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
        # `tegrastats --stop` would also stop the instances that other users started.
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
                    # Our own clock, as the timestamps of tegrastats are whole seconds at best.
                    now = time.perf_counter()
                    self._samples.extend([now, watts, reading.celsius or 0, reading.gpu_mhz or 0])
