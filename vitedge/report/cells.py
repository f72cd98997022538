"""How each figure of a variant is written, the same in every view."""

from collections.abc import Callable, Iterable

from vitedge.measure.results import Power, Variant
from vitedge.outputs.figures import Rate
from vitedge.targets.conditions import Board, BuiltEngine, Conditions

ABSENT = "-"
PUBLISHED_NOTE = (
    "* Published for all 50,000 ImageNet validation images; not measured here, and never used in "
    "the verdict."
)


def figure(value: float | None, form: str) -> str:
    return ABSENT if value is None else form.format(value)


def milliseconds(value: float | None) -> str:
    return figure(value, "{:.2f}" if value and value < 10 else "{:.1f}")


def power_cells(power: Power | None) -> tuple[str, str]:
    """Watts, and millijoules an image."""
    return (
        (f"{power.watts:.1f}", f"{power.millijoules_per_image:.1f}") if power else (ABSENT, ABSENT)
    )


def _top1(variant: Variant) -> str:
    if variant.accuracy_source == "published":
        return figure(variant.published_top1, "{:.2f}*")
    return figure(variant.top1, "{:.2f}")


def _drop_interval(variant: Variant) -> str:
    if variant.drop_ci is None or variant.role == "reference":
        return ABSENT
    return "{:.2f} to {:.2f}".format(*variant.drop_ci)


def _count(rate: Rate | None) -> str:
    return f"{rate.count}/{rate.total}" if rate else ABSENT


def _latency(percentile: str) -> Callable[[Variant], str]:
    return lambda variant: milliseconds(getattr(variant.latency_ms, percentile, None))


COLUMNS: dict[str, Callable[[Variant], str]] = {
    "top-1": _top1,
    "top-5": lambda variant: figure(variant.top5, "{:.2f}"),
    "drop": lambda variant: figure(variant.drop, "{:.2f}"),
    "95% interval": _drop_interval,
    "agrees %": lambda variant: figure(variant.agreement, "{:.1f}"),
    "missed": lambda variant: _count(variant.gate.escapes if variant.gate else None),
    "rejected": lambda variant: _count(variant.gate.false_rejects if variant.gate else None),
    "score error": lambda variant: figure(variant.calibration_error, "{:.1f}"),
    "p50 ms": _latency("p50"),
    "p90 ms": _latency("p90"),
    "p99 ms": _latency("p99"),
    "speed": lambda variant: figure(variant.speedup, "{:.2f}x"),
    "images/s": lambda variant: figure(variant.throughput, "{:.1f}"),
    "file MB": lambda variant: figure(variant.size_mb, "{:.1f}"),
    "RAM MB": lambda variant: figure(variant.peak_memory_mb, "{:.0f}"),
    "GPU MB": lambda variant: figure(variant.gpu_memory_mb, "{:.0f}"),
    "watts": lambda variant: power_cells(variant.power)[0],
    "mJ/image": lambda variant: power_cells(variant.power)[1],
    "GMACs": lambda variant: figure(variant.gmacs_exported, "{:.2f}"),
}


def filled_columns(variants: list[Variant], among: Iterable[str] = COLUMNS) -> list[str]:
    return [name for name in among if any(COLUMNS[name](each) != ABSENT for each in variants)]


def notes(variants: list[Variant]) -> list[str]:
    """What the table cannot say, with each remark once."""
    names: dict[str, list[str]] = {}
    for variant in variants:
        if variant.note:
            names.setdefault(variant.note, []).append(variant.name)
    lines = [f"{', '.join(some)}: {note}" for note, some in names.items()]
    if any(variant.accuracy_source == "published" for variant in variants):
        lines.append(PUBLISHED_NOTE)
    return lines + describe_rails(variant.power for variant in variants)


def describe_rails(readings: Iterable[Power | None]) -> list[str]:
    rails = dict.fromkeys(" + ".join(power.rails) for power in readings if power)
    return [f"Power is that of {names}, with what it draws when idle." for names in rails]


def describe_engine(name: str, engine: BuiltEngine) -> str:
    layers = ", ".join(f"{count} {precision}" for precision, count in engine.layers.items())
    found = (
        f", with {layers} layers and {engine.fused_attention} fused attentions" if layers else ""
    )
    return f"The engine of {name} is {engine.size_mb:.1f} MB{found}: {engine.path}"


def describe_board(board: Board, celsius: float | None) -> str:
    facts = [
        board.model or "An unnamed board",
        board.jetpack and f"JetPack {board.jetpack}",
        board.l4t and f"L4T {board.l4t}",
        board.power_mode and f"power mode {board.power_mode}",
        *(_clock(name, *limits) for name, limits in board.clocks_mhz.items()),
        celsius is not None and f"{celsius:.0f} C",
    ]
    return ", ".join(fact for fact in facts if fact) + "."


def _clock(name: str, low: float, high: float) -> str:
    span = "pinned at" if low == high else f"{low:.0f} to"
    return f"{name.upper()} {span} {high:.0f} MHz"


def describe_conditions(conditions: Conditions, batch_size: int) -> str:
    features = f" ({', '.join(conditions.features)})" if conditions.features else ""
    threads = f"{conditions.threads} thread{'s' * (conditions.threads > 1)}"
    host = f" at {conditions.host}" if conditions.host else ""
    settings = f"batch {batch_size}" if conditions.capability else f"{threads}, batch {batch_size}"
    board = conditions.board and f" {describe_board(conditions.board, conditions.temperature_c)}"
    return f"{conditions.engine} on {conditions.device}{features}{host}, {settings}.{board or ''}"
