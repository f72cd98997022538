"""How much of the CPU other programs take, on Linux."""

from __future__ import annotations

import os
from pathlib import Path

from .system_info import read_system_file

# Of the columns of /proc/stat. Those after `COUNTED` repeat earlier ones.
IDLE, WAITING_FOR_DISK, COUNTED = 3, 4, 8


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
