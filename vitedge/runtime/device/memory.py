"""A process's resident memory, on Linux."""

from __future__ import annotations

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..backends.registry import find_backend
from ..deployable import Deployable
from ..isolation import call_alone

MARK = "peak bytes: "


def peak_memory_bytes() -> int | None:
    """This process's highest resident size. getrusage would include the parent's."""
    return _status("VmHWM")


def resident_bytes() -> int | None:
    return _status("VmRSS")


def peak_of_running(engine: str, model: Deployable, threads: int, batch_size: int) -> int | None:
    """In a process that only loads and runs this model."""
    _, output = call_alone(_run_and_report, engine, asdict(model), threads, batch_size)
    found = re.search(MARK + r"(\d+)", output)
    return int(found.group(1)) if found else None


def _run_and_report(engine: str, model: dict[str, Any], threads: int, batch_size: int) -> None:
    runner = find_backend(engine).open(Deployable.from_dict(model), threads, batch_size)
    for _ in range(3 if runner.stays_loaded else 1):
        runner(runner.sample_input(batch_size))
    print(MARK + json.dumps(peak_memory_bytes() if runner.stays_loaded else _peak_of_children()))


def _peak_of_children() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024


def _status(field: str) -> int | None:
    status = Path("/proc/self/status")
    text = status.read_text(errors="replace") if status.exists() else ""
    found = re.search(field + r":\s+(\d+) kB", text)
    return int(found.group(1)) * 1024 if found else None
