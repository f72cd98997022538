"""Where a figure was measured, and what was built there."""

from typing import Any

from pydantic import BaseModel


class Board(BaseModel):
    """`clocks_mhz` holds the least and the most for the CPU and the GPU. Pinned, they are equal."""

    model: str | None
    l4t: str | None
    jetpack: str | None
    power_mode: str | None
    clocks_mhz: dict[str, tuple[float, float]]

    def has_other_settings(self, before: "Board") -> bool:
        """Linux throttles a hot board by lowering a clock's limit, which changes no setting."""
        throttled = {clock for clock, *_ in self.moved_limits(before)}
        clocks = (self.clocks_mhz.keys() & before.clocks_mhz) - throttled
        is_repinned = any(self.clocks_mhz[clock] != before.clocks_mhz[clock] for clock in clocks)
        return is_repinned or self.power_mode != before.power_mode

    def moved_limits(self, before: "Board") -> list[tuple[str, float, float]]:
        """Each such clock, with its limit before and now."""
        clocks = sorted(self.clocks_mhz.keys() & before.clocks_mhz)
        limits = ((name, before.clocks_mhz[name][1], self.clocks_mhz[name][1]) for name in clocks)
        return [each for each in limits if each[1] != each[2]]


class Conditions(BaseModel):
    """`device` is the processor that ran the model. `host` is set if it was reached by ssh.

    `bf16_runs_as` is what OpenVINO computes in there, for a file that allows it bfloat16.
    """

    target: str
    engine: str
    device: str
    features: list[str]
    system: str
    threads: int
    host: str | None = None
    capability: str | None = None
    tensorrt: str | None = None
    bf16_runs_as: str | None = None
    board: Board | None = None
    temperature_c: float | None = None

    @property
    def processor(self) -> str:
        return self.device + (f" ({', '.join(self.features)})" if self.features else "")

    def key(self) -> dict[str, Any]:
        """What must be the same for two figures to count as one."""
        return self.model_dump(exclude={"temperature_c"})


class BuiltEngine(BaseModel):
    """`layers` counts those of each precision, as TensorRT reports. `path` is on the device."""

    path: str
    size_mb: float
    layers: dict[str, int] = {}
    fused_attention: int | None = None
    slowest_layers_ms: list[tuple[str, float]] = []
