"""Peak memory. As a program, `MODEL THREADS BATCH` prints that of loading and running a model."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path

from .engine import Engine


def peak_memory_bytes() -> int | None:
    """This process's highest resident size, on Linux. getrusage would include the parent's."""
    status = Path("/proc/self/status")
    peak = re.search(rb"VmHWM:\s+(\d+) kB", status.read_bytes()) if status.exists() else None
    return int(peak.group(1)) * 1024 if peak else None


if __name__ == "__main__":
    engine = Engine(Path(sys.argv[1]), int(sys.argv[2]))
    for _ in range(3):
        engine(engine.sample_input(int(sys.argv[3])))
    print(json.dumps(peak_memory_bytes()))
