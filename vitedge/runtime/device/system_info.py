"""Describing this machine: its CPU, its packages and, on a board, its power mode and clocks.

It needs only the standard library, changes no setting, and needs no root.
"""

from __future__ import annotations

import importlib
import importlib.util
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from ..cache import existing_root
from ..errors import VitedgeError
from ..machine import call_in_subprocess, describe_cpu, parse_version, system_file

# Each JetPack's first L4T release, newest first.
JETPACKS = (
    ((39, 2), "7.2"),
    ((38, 4), "7.1"),
    ((38, 2), "7.0"),
    ((36, 4, 3), "6.2"),
    ((36, 4), "6.1"),
    ((36, 2), "6.0"),
    ((35, 2), "5.1"),
    ((35, 1), "5.0"),
    ((32, 6), "4.6"),
)
GPU_CLOCK_NAME = re.compile(r"gpu|ga10b|gv11b")
COMMAND_TIMEOUT_SECONDS = 10
VERSION_PREFIX, CRASHES = "version: ", "(crashes when imported)"
# Each module, and the name that pip knows it by.
PACKAGES = {
    "numpy": "numpy",
    "PIL": "pillow",
    "onnxruntime": "onnxruntime",
    "openvino": "openvino",
    "tensorrt": "tensorrt",
}


def require_numpy_and_pillow() -> None:
    missing = [PACKAGES[name] for name in ("numpy", "PIL") if not _imported_version(name)]
    if missing:
        raise VitedgeError(
            f"{sys.executable} lacks {' and '.join(missing)}, and vitedge installs nothing. Run "
            f"`pip install {' '.join(missing)}` there, or name another Python with --device-python."
        )


def system_info() -> dict[str, Any]:
    """What `vitedge doctor` shows."""
    cpu, features = describe_cpu()
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu,
        "features": features,
        "board": describe_board(),
        "temperature_c": hottest_celsius(),
        "python": f"{platform.python_version()} ({sys.executable})",
        "packages": {package: _package_version(name) for name, package in PACKAGES.items()},
        "cache": str(existing_root()),
        "free_gb": shutil.disk_usage(existing_root()).free / 1e9,
    }


def describe_board() -> dict[str, Any] | None:
    """None unless this is an embedded board, such as a Jetson."""
    model = read_system_file(system_file("proc/device-tree/model"))
    l4t = parse_l4t(read_system_file(system_file("etc/nv_tegra_release")))
    if not model and not l4t:
        return None
    return {
        "model": model or None,
        "l4t": l4t,
        "jetpack": l4t and jetpack_of(l4t),
        "power_mode": parse_power_mode(_output_of("nvpmodel", "-q")),
        "clocks_mhz": _clock_limits(),
    }


def parse_l4t(release: str) -> str | None:
    match = re.search(r"R(\d+) \(release\), REVISION: ([\d.]*\d)", release)
    return match and ".".join(match.groups())


def jetpack_of(l4t: str) -> str | None:
    release = parse_version(l4t)
    known = (name for first, name in JETPACKS if first[0] == release[0] and first <= release)
    return next(known, None)


def parse_power_mode(output: str) -> str | None:
    """The mode's name. Its number means something else on each board."""
    match = re.search(r"NV Power Mode: *(\S.*)", output)
    return match and match.group(1).strip()


def is_real_temperature(sensor: str, celsius: float) -> bool:
    """Sensors that are off read -256, and the PMIC's is a constant."""
    return celsius > -100 and not sensor.upper().startswith("PMIC")


def hottest_celsius() -> float | None:
    readings = []
    for zone in system_file("sys/class/thermal").glob("thermal_zone*"):
        celsius = _read_number(zone / "temp", 1000)
        if celsius is not None and is_real_temperature(read_system_file(zone / "type"), celsius):
            readings.append(celsius)
    return max(readings, default=None)


def find_program(name: str) -> str | None:
    """A command run over ssh often lacks the sbin folders on its PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")


def _clock_limits() -> dict[str, list[float]]:
    """Each clock's minimum and maximum in MHz. They are equal if the clock is pinned."""
    cpu = system_file("sys/devices/system/cpu/cpu0/cpufreq")
    limits = {"cpu": [_read_number(cpu / f"scaling_{end}_freq", 1e3) for end in ("min", "max")]}
    for folder in sorted(system_file("sys/class/devfreq").glob("*")):
        if GPU_CLOCK_NAME.search(folder.name) and "gpu" not in limits:
            limits["gpu"] = [_read_number(folder / f"{end}_freq", 1e6) for end in ("min", "max")]
    return {name: [low, high] for name, (low, high) in limits.items() if low and high}


def read_system_file(path: Path) -> str:
    """The text of a system file, or "" if it cannot be read."""
    try:
        content = path.read_bytes() or b""  # a sensor that is asleep gives None
    except OSError:
        return ""
    return content.decode(errors="replace").strip("\0 \n")


def _read_number(path: Path, divisor: float) -> float | None:
    text = read_system_file(path)
    return int(text) / divisor if re.fullmatch(r"-?\d+", text) else None


def _output_of(name: str, *arguments: str) -> str:
    program = find_program(name)
    if not program:
        return ""
    try:
        done = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def _package_version(name: str) -> str | None:
    """An engine is imported in a process of its own, as on some boards that aborts."""
    if name in ("numpy", "PIL"):
        return _imported_version(name)
    if not importlib.util.find_spec(name):
        return None
    code, output = call_in_subprocess(_print_version, name)
    found = re.search(VERSION_PREFIX + r"(\d\S*)", output)
    return CRASHES if code else found and found.group(1)


def _print_version(name: str) -> None:
    print(f"{VERSION_PREFIX}{_imported_version(name)}")


def _imported_version(name: str) -> str | None:
    try:
        return str(importlib.import_module(name).__version__)
    except (ImportError, AttributeError):
        return None
