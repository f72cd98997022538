"""What kind of machine this is, and running work in its threads or in a fresh process."""

from __future__ import annotations

import json
import os
import platform
import re
import subprocess
import sys
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Callable, Iterable, Iterator, TypeVar

# The features that decide which float and integer kernels run.
KERNEL_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm")
ARM_MACHINES = "aarch64", "arm64"
# The first entry of the path would be the working folder, which may hold anything.
PROGRAM = (
    "import importlib, json, sys; sys.path[0] = sys.argv[1];"
    "getattr(importlib.import_module(sys.argv[2]), sys.argv[3])(*json.load(sys.stdin))"
)
Item = TypeVar("Item")
Made = TypeVar("Made")
# Each holds a whole decoded photo.
MAX_WORKERS = 8
# x86 without VNNI adds two uint8 x int8 products in 16 bits. 2 x 255 x 64 still fits.
X86_WEIGHT_LIMIT = 64


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def physical_cores() -> int:
    """An engine's default. Two threads on one core share its arithmetic units, and are slower."""
    if hasattr(os, "sched_getaffinity"):
        folder = system_file("sys/devices/system/cpu")
        files = (folder / f"cpu{x}/topology/thread_siblings_list" for x in os.sched_getaffinity(0))
        return len({file.read_text() if file.exists() else file for file in files})
    try:
        import psutil
    except ImportError:
        return available_cores()
    return int(psutil.cpu_count(logical=False) or available_cores())


def is_arm() -> bool:
    return platform.machine().lower() in ARM_MACHINES


def may_overflow_full_range() -> bool:
    """x86 without VNNI adds two products in 16 bits. Off Linux, VNNI cannot be ruled in."""
    return not is_arm() and not any("vnni" in flag for flag in cpu_flags())


def describe_cpu() -> tuple[str, list[str]]:
    """The processor's name and, on Linux, which of `KERNEL_FEATURES` it has."""
    name = _cpuinfo().get("model name") or platform.processor() or platform.machine()
    flags = cpu_flags()
    return name, [feature for feature in KERNEL_FEATURES if feature in flags]


def cpu_flags() -> list[str]:
    fields = _cpuinfo()
    return (fields.get("flags") or fields.get("Features") or "").split()


def is_jetson() -> bool:
    return system_file("etc/nv_tegra_release").exists()


def system_file(path: str) -> Path:
    """In a container, VITEDGE_HOST_ROOT names where the board's own files are mounted."""
    return Path(os.environ.get("VITEDGE_HOST_ROOT") or "/", path)


def _cpuinfo() -> dict[str, str]:
    fields = {}
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        key, _, value = line.partition(":")
        fields[key.strip()] = value.strip()
    return fields


def parse_version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", text)[:3])


def call_in_subprocess(function: Callable[..., None], *arguments: object) -> tuple[int, str]:
    """Return the exit code and all that was printed. The arguments are passed as JSON."""
    root = Path(__file__).resolve().parents[__name__.count(".")]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, str(root), function.__module__, function.__name__],
        input=json.dumps(arguments, default=str),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    return done.returncode, done.stdout


def prefetch(make: Callable[[Item], Made], items: Iterable[Item], spare: int = 0) -> Iterator[Made]:
    """`map`, in threads. At most two for each thread, and `spare` more, are made before their turn.

    Pillow, PyAV and hashlib all let other threads run while they work.
    """
    workers = min(available_cores(), MAX_WORKERS)
    waiting: deque[Future[Made]] = deque()
    with ThreadPoolExecutor(workers) as threads:
        try:
            for item in items:
                waiting.append(threads.submit(make, item))
                if len(waiting) > 2 * workers + spare:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            for unwanted in waiting:
                unwanted.cancel()
