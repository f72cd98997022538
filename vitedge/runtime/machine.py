"""What kind of machine this is."""

from __future__ import annotations

import os
import platform
from pathlib import Path

# The features that decide which float and integer kernels run.
KERNEL_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm")


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def describe_cpu() -> tuple[str, list[str]]:
    """The processor's name and, on Linux, its kernel features."""
    name = _cpu_facts().get("model name") or platform.processor() or platform.machine()
    flags = cpu_flags()
    return name, [feature for feature in KERNEL_FEATURES if feature in flags]


def cpu_flags() -> list[str]:
    facts = _cpu_facts()
    return (facts.get("flags") or facts.get("Features") or "").split()


def is_jetson() -> bool:
    return system_file("etc/nv_tegra_release").exists()


def system_file(path: str) -> Path:
    """In a container, VITEDGE_HOST_ROOT names where the board's own files are mounted."""
    return Path(os.environ.get("VITEDGE_HOST_ROOT") or "/", path)


def _cpu_facts() -> dict[str, str]:
    facts = {}
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        key, _, value = line.partition(":")
        facts[key.strip()] = value.strip()
    return facts
