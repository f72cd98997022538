"""What a board is and how it is set. Everything here only reads, and needs no root."""

from __future__ import annotations

import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from ..machine import system_file
from ..versions import parse_version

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
COMMAND_SECONDS = 10


def describe_board() -> dict[str, Any] | None:
    """None for a machine that is no board."""
    model = _read(system_file("proc/device-tree/model"))
    l4t = parse_l4t(_read(system_file("etc/nv_tegra_release")))
    if not model and not l4t:
        return None
    return {
        "model": model or None,
        "l4t": l4t,
        "jetpack": l4t and jetpack_of(l4t),
        "power_mode": parse_power_mode(_output_of("nvpmodel", "-q")),
        "clocks_mhz": _clocks(),
    }


def parse_l4t(release: str) -> str | None:
    found = re.search(r"R(\d+) \(release\), REVISION: ([\d.]*\d)", release)
    return found and ".".join(found.groups())


def jetpack_of(l4t: str) -> str | None:
    release = parse_version(l4t)
    known = (name for first, name in JETPACKS if first[0] == release[0] and first <= release)
    return next(known, None)


def parse_power_mode(answer: str) -> str | None:
    """The mode's name. Its number means something else on each board."""
    found = re.search(r"NV Power Mode: *(\S.*)", answer)
    return found and found.group(1).strip()


def is_real_temperature(sensor: str, celsius: float) -> bool:
    """Sensors that are off read -256, and the PMIC's is a constant."""
    return celsius > -100 and not sensor.upper().startswith("PMIC")


def hottest_celsius() -> float | None:
    readings = []
    for zone in system_file("sys/class/thermal").glob("thermal_zone*"):
        celsius = _number(zone / "temp", 1000)
        if celsius is not None and is_real_temperature(_read(zone / "type"), celsius):
            readings.append(celsius)
    return max(readings, default=None)


def find_program(name: str) -> str | None:
    """A command run over ssh often lacks the sbin folders on its PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")


def _clocks() -> dict[str, list[float]]:
    """The least and the most that each clock may run at. They are equal once pinned."""
    cpu = system_file("sys/devices/system/cpu/cpu0/cpufreq")
    limits = {"cpu": [_number(cpu / f"scaling_{end}_freq", 1e3) for end in ("min", "max")]}
    for folder in sorted(system_file("sys/class/devfreq").glob("*")):
        if GPU_CLOCK_NAME.search(folder.name) and "gpu" not in limits:
            limits["gpu"] = [_number(folder / f"{end}_freq", 1e6) for end in ("min", "max")]
    return {name: [low, high] for name, (low, high) in limits.items() if low and high}


def _read(path: Path) -> str:
    try:
        content = path.read_bytes() or b""  # a sensor that is asleep gives None
    except OSError:
        return ""
    return content.decode(errors="replace").strip("\0 \n")


def _number(path: Path, divisor: float) -> float | None:
    text = _read(path)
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
            timeout=COMMAND_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")
