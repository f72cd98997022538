"""A process's resident memory, on Linux."""

from __future__ import annotations

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..backends.registry import find_backend
from ..deployable import Deployable
from ..isolation import call_in_subprocess
from .system_info import read_system_file

REPORT_PREFIX = "peak bytes: "


def peak_memory_bytes() -> int | None:
    """This process's highest resident size. getrusage would include the parent's."""
    return _status_bytes("VmHWM")


def resident_bytes() -> int | None:
    return _status_bytes("VmRSS")


def model_peak_bytes(engine: str, model: Deployable, threads: int, batch_size: int) -> int | None:
    """The peak resident bytes of a new process that only loads and runs this model."""
    _, output = call_in_subprocess(_run_and_report, engine, asdict(model), threads, batch_size)
    match = re.search(REPORT_PREFIX + r"(\d+)", output)
    return int(match.group(1)) if match else None


def _run_and_report(engine: str, model: dict[str, Any], threads: int, batch_size: int) -> None:
    backend, stages = find_backend(engine), Deployable.from_dict(model).stages
    runners = [backend.open(stage, threads, batch_size) for stage in stages]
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
