"""Reading a line of tegrastats, from JetPack 4 to 7."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .board import is_real_temperature

# The first set that a board has gives its total. Its other rails are parts of those.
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


@dataclass(frozen=True)
class Reading:
    """`watts` holds each rail, and `total_rails` names those that add up to the whole."""

    watts: dict[str, float]
    total_rails: tuple[str, ...]
    celsius: float | None = None
    gpu_mhz: float | None = None


def parse_tegrastats(line: str) -> Reading:
    watts = {name: int(now) / 1000 for name, now in _RAIL.findall(line) if name != "NC"}
    sensors = [(name, float(value)) for name, value in _SENSOR.findall(line)]
    clock = _GPU_CLOCK.search(line)
    return Reading(
        watts,
        next((rails for rails in TOTAL_RAILS if set(rails) <= set(watts)), ()),
        max((value for name, value in sensors if is_real_temperature(name, value)), default=None),
        float(clock.group(1)) if clock else None,
    )
