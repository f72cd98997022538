"""Tables of text, and how each figure of a variant is written in them, the same in every view."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vitedge.deploy.conditions import Board, BuiltEngine, Conditions
from vitedge.measure.results import BlockSummary, Power, Timing, Variant, typical_ms
from vitedge.measure.verdict import describe_ms
from vitedge.tasks.figures import TOP1, Interval, Metrics, Rate
from vitedge.tasks.metrics import AGREEMENT, BALANCED, METRICS, SYNTHETIC_AUROC, title_of

ABSENT, MEAN_MARK = "-", "^"
METRIC_HEADINGS = {name: each.title for name, each in METRICS.items() if name != TOP1}
METRIC_HEADINGS |= {BALANCED.name: "balanced", AGREEMENT.name: "agreement"}
METRIC_HEADINGS |= {SYNTHETIC_AUROC.name: "synthetic AUROC"}
OWN_METRIC = "your metric"
ACCURACY_COLUMNS = "top-1", *METRIC_HEADINGS.values(), OWN_METRIC
PUBLISHED_NOTE = (
    "* Published for all 50,000 ImageNet validation images; not measured here, and never used in "
    "the verdict."
)


@dataclass(frozen=True)
class Cell:
    """`bar` and `shade` run from 0 to 1."""

    text: str
    bar: float | None = None
    shade: float | None = None


@dataclass(frozen=True)
class Table:
    """The first `text_columns` hold words, and the rest figures. Row `marked` stands out."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    caption: str = ""
    text_columns: int = 1
    marked: int | None = None

    @property
    def cells(self) -> list[list[Cell]]:
        return [[Cell(x) if isinstance(x, str) else x for x in row] for row in self.rows]

    @property
    def texts(self) -> list[list[str]]:
        return [[cell.text for cell in row] for row in self.cells]


def share(value: float | None, most: float) -> float:
    return min(max((value or 0) / most, 0), 1) if most > 0 else 0


def shaded_grid(
    grid: Sequence[Sequence[float]], form: str, scale: float = 1, power: float = 1
) -> list[list[str | Cell]]:
    """Rows are numbered from 0, and padded to one length. A `power` below 1 lifts faint cells."""
    most, width = max(map(max, grid)), max(map(len, grid))
    return [
        [
            str(index),
            *(Cell(form.format(scale * each), shade=share(each, most) ** power) for each in row),
            *[""] * (width - len(row)),
        ]
        for index, row in enumerate(grid)
    ]


def figure(value: float | None, form: str) -> str:
    return ABSENT if value is None else form.format(value)


def milliseconds(value: float | None) -> str:
    return ABSENT if value is None else describe_ms(value)


def describe_drop(points: float | None, digits: int = 2) -> str:
    """A drop below zero is a riddle."""
    if points is not None and round(points, digits) < 0:
        return f"gain {-points:.{digits}f}"
    return figure(points, f"{{:z.{digits}f}}")


def describe_range(interval: Interval | None, digits: int = 2) -> str:
    return f"{interval[0]:z.{digits}f} to {interval[1]:z.{digits}f}" if interval else ABSENT


def describe_ranks(block: BlockSummary) -> str:
    return ", ".join(f"{name} {rank}" for name, rank in block.ranks.items()) or ABSENT


def _top1(variant: Variant) -> str:
    if variant.accuracy_source == "published":
        return figure(variant.published_top1, "{:.2f}*")
    return figure(variant.top1, "{:.2f}")


def _metric(name: str) -> Callable[[Variant], str]:
    """Beside top-1, only the one that the budget is in."""

    def cell(variant: Variant) -> str:
        is_shown = variant.metric == name or variant.top1 is None
        return figure(variant.metrics.get(name) if is_shown else None, "{:.2f}")

    return cell


def _drop_interval(variant: Variant) -> str:
    return describe_range(None if variant.role == "reference" else variant.drop_ci)


def _speed_interval(row: Variant | Timing) -> str:
    return describe_range(None if row.speedup_ci == (1, 1) else row.speedup_ci)


def _count(rate: Rate | None) -> str:
    return f"{rate.count}/{rate.total}" if rate and rate.total else ABSENT


def _latency(percentile: str) -> Callable[[Variant], str]:
    return lambda variant: milliseconds(getattr(variant.latency_ms, percentile, None))


def _typical_latency(row: Variant | Timing) -> str:
    return milliseconds(typical_ms(row)) + (MEAN_MARK if row.cascade and row.latency_ms else "")


# Each takes a `Variant`. Those in `TIMING_COLUMNS` also take a `Timing`. What decides comes first,
# as a narrow screen scrolls to the rest.
COLUMNS: dict[str, Callable[[Any], str]] = {
    "precision": lambda row: (row.precision or ABSENT).upper(),
    "top-1": _top1,
    **{heading: _metric(name) for name, heading in METRIC_HEADINGS.items()},
    OWN_METRIC: lambda row: figure(None if row.metric in METRICS else row.accuracy, "{:.2f}"),
    "drop": lambda row: describe_drop(row.drop),
    "95% interval": _drop_interval,
    "missed": lambda row: _count(row.gate.escapes if row.gate else None),
    "rejected": lambda row: _count(row.gate.false_rejects if row.gate else None),
    "unknown": lambda row: _count(row.unknown),
    "p50 ms": _typical_latency,
    "speed": lambda row: figure(row.speedup, "{:.2f}x"),
    "file MB": lambda row: figure(row.size_mb, "{:.1f}"),
    "RAM MB": lambda row: figure(row.peak_memory_mb, "{:.0f}"),
    "GPU MB": lambda row: figure(row.gpu_memory_mb, "{:.0f}"),
    "watts": lambda row: figure(row.power and row.power.watts, "{:.1f}"),
    "mJ/image": lambda row: figure(row.power and row.power.millijoules_per_image, "{:.1f}"),
    "speed interval": _speed_interval,
    "target": lambda row: row.target or ABSENT,
    "agrees %": lambda row: figure(row.agreement, "{:.1f}"),
    "top-5": lambda row: figure(row.top5, "{:.2f}"),
    "score error": lambda row: figure(row.calibration_error, "{:.1f}"),
    "p90 ms": _latency("p90"),
    "p99 ms": _latency("p99"),
    "images/s": lambda row: figure(row.throughput, "{:.1f}"),
    "GMACs": lambda row: figure(row.gmacs_exported, "{:.2f}"),
}
TIMING_COLUMNS = (
    *("precision", "p50 ms", "p90 ms", "p99 ms", "images/s"),
    *("file MB", "RAM MB", "watts", "mJ/image"),
)
TOP_K = 5


def filled_columns(variants: list[Variant], among: Iterable[str] = COLUMNS) -> list[str]:
    filled = (name for name in among if any(COLUMNS[name](each) != ABSENT for each in variants))
    return [name for name in filled if name != "top-5" or any(map(has_top5, variants))]


def has_top5(figures: Variant | Metrics) -> bool:
    """With five classes or fewer it is always 100, and says nothing."""
    return figures.top5 is not None and (figures.top5 < 100 or len(figures.classes) > TOP_K)


def models_table(variants: list[Variant], marked: int | None = None) -> Table:
    shown = filled_columns(variants)
    if len({each.target for each in variants}) == 1 and "target" in shown:
        shown.remove("target")
    rows = [[each.name, *(COLUMNS[name](each) for name in shown)] for each in variants]
    return Table(["model", *shown], rows, marked=marked)


def notes(variants: list[Variant]) -> list[str]:
    """What the table cannot say, with each remark once."""
    names: dict[str, list[str]] = {}
    for variant in variants:
        if variant.note:
            names.setdefault(variant.note, []).append(variant.name)
    lines = [f"{', '.join(some)}: {note}" for note, some in names.items()]
    if len(variants) > 1 and variants[0].metric != TOP1:
        lines.append(f"Drop is in points of {title_of(variants[0].metric)}.")
    if any(variant.accuracy_source == "published" for variant in variants):
        lines.append(PUBLISHED_NOTE)
    return lines + describe_stages(variants) + describe_rails(each.power for each in variants)


def describe_stages(rows: Sequence[Variant | Timing]) -> list[str]:
    lines = []
    for row in rows:
        if not (cascade := row.cascade):
            continue
        passed_on = "some" if cascade.passed_on is None else f"{cascade.passed_on:.0%}"
        line = (
            f"{row.name} is a cascade. Its quick stage, made from {cascade.quick_source} (licence: "
            f"{cascade.quick_licence or 'unknown'}), passes on {passed_on} of the images."
        )
        if cascade.worst_ms:
            worst = milliseconds(cascade.worst_ms)
            line = f"{MEAN_MARK} The mean, as {line} Each of those takes {worst} ms."
        lines.append(line)
    return lines


def describe_rails(readings: Iterable[Power | None]) -> list[str]:
    rails = dict.fromkeys(" + ".join(power.rails) for power in readings if power)
    return [f"Power is that of {names}, with what it draws when idle." for names in rails]


def describe_engine(name: str, engine: BuiltEngine) -> str:
    layers = ", ".join(f"{count} {precision}" for precision, count in engine.layers.items())
    found = f", with {layers} layers" if layers else ""
    if layers and engine.fused_attention is not None:
        found += f" and {engine.fused_attention} fused attentions"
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


def describe_threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def describe_conditions(where: Conditions, batch_size: int) -> str:
    host = f" at {where.host}" if where.host else ""
    threads = "" if where.capability else f"{describe_threads(where.threads)}, "
    board = f" {describe_board(where.board, where.temperature_c)}" if where.board else ""
    return f"{where.engine} on {where.processor}{host}, {threads}batch {batch_size}.{board}"
