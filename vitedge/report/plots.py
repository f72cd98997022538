"""Drawing accuracy against a cost, and missed defects against rejected good parts.

Points are labelled by textalloc, each with a leader line.
"""

import html
import io
import math
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import matplotlib
import numpy as np
import textalloc
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullLocator

from vitedge.measure.results import Budget
from vitedge.measure.verdict import describe_errors
from vitedge.report.plot_points import Chart, Point
from vitedge.support.messages import printable
from vitedge.tasks.figures import TOP1, AnomalyFigures, GateFigures
from vitedge.tasks.metrics import title_of

Place = tuple[float, float]
# In the figure's points: a marker's radius, the room around it, and the space around a label.
MARKER, CLEARANCE, SPACE = 7, 16, 2.5
_TIDY = {"avoid_label_lines_overlap": True, "avoid_crossing_label_lines": True}
# The page's style sheet finds each by its value, and swaps it in dark mode.
INK, FAINT, GRID, PAPER = "#1a1a1a", "#6b6b6b", "#e4e4e4", "#ffffff"
# Okabe and Ito's colours, and a shape as well, so that no reader depends on colour.
STYLES = {"reference": (FAINT, "s"), "compressed": ("#0072b2", "o"), "baseline": ("#d55e00", "^")}
KEY = (
    "■ original   ● compressed   ▲ baseline, a small CNN   hollow: published   ringed: recommended"
)
FONT_SIZE = 12
LABEL_STYLE: dict[str, Any] = {
    "textsize": FONT_SIZE,
    "textcolor": INK,
    "linecolor": FAINT,
    "linewidth": 0.7,
}
# In square points, for a number and its marker.
LABEL_AREA = 1800
# Points further below the best than this sit on the axis, so that the rest can be told apart.
DEEPEST = 15
LEFT, BOTTOM, EDGE = 46, 40, 10


def label_points(
    axes: Axes,
    labelled: Mapping[str, Place],
    texts: Sequence[str],
    points: Sequence[Place],
    lines: Sequence[tuple[Place, Place]],
) -> None:
    """Each try gives up more, until all labels have room. The first keeps them off `lines`.

    A label stays well clear of all `points`, so that only its leader says whose it is.
    """
    (xs, ys), avoided_points = np.array([*labelled.values()]).T, np.array(points).T
    avoided = {
        "x_lines": [[a[0], b[0]] for a, b in lines],
        "y_lines": [[a[1], b[1]] for a, b in lines],
    }
    tidy: list[dict[str, Any]] = [
        {"max_distance": 0.3, **_TIDY, **(avoided if lines else {})},
        {"max_distance": 0.7, "nbr_candidates": 600, **_TIDY},
    ]
    crowded: list[dict[str, Any]] = [
        {"max_distance": 1, "nbr_candidates": count} for count in (2000, 12_000)
    ]
    for settings in [*tidy, *crowded]:
        clearance = MARKER if settings is crowded[-1] else CLEARANCE
        sizes: Any = np.full(len(points), clearance - SPACE)
        with redirect_stdout(io.StringIO()):  # it prints when it can place none
            placed: tuple[Any, ...] = textalloc.allocate(
                *(axes, xs, ys, list(map(_as_wide_as_shown, texts))),
                x_scatter=avoided_points[0],
                y_scatter=avoided_points[1],
                scatter_sizes=sizes,
                min_distance=(MARKER + SPACE) / axes.bbox.width,
                margin=SPACE / axes.bbox.width,
                draw_all=False,
                va="center",
                **settings | LABEL_STYLE,
            )
        *_, labels, leaders = placed
        if all(labels) or settings is crowded[-1]:
            break
        for artist in filter(None, [*labels, *leaders]):
            artist.remove()
    for name, label, leader, text in zip(labelled, labels, leaders, texts, strict=True):
        if label and leader:
            label.set(text=text, gid=f"label-{name}")
            leader.set(gid=f"leader-{name}")


def is_wide(char: str) -> bool:
    return unicodedata.east_asian_width(char) in ("W", "F")


def _as_wide_as_shown(text: str) -> str:
    """Matplotlib's own font lacks these characters, which a reader's shows a whole em wide."""
    return "".join("@" if is_wide(char) else char for char in text)


@dataclass(frozen=True)
class Canvas:
    """In points, which are also the SVG's units."""

    name: str
    width: int
    height: int
    has_room_for_names: bool

    def for_chart(self, chart: Chart) -> "Canvas":
        """Taller, if its labels need that."""
        needed = len(chart.labelled) * LABEL_AREA // (self.width - LEFT - EDGE) + BOTTOM + EDGE
        return replace(self, height=max(self.height, needed))


WIDE, NARROW = Canvas("wide", 680, 380, True), Canvas("narrow", 360, 270, False)


def inline_svg(chart: Chart, canvas: Canvas, key: str) -> str:
    """`key` keeps its ids apart from those of the page's other plots."""
    canvas = canvas.for_chart(chart)
    with drawing(canvas.width, canvas.height, {"svg.hashsalt": f"{key}-{canvas.name}"}) as figure:
        draw_chart(figure, chart, canvas, 0)
        hints = {f"point-{at}": chart.describe(x) for at, x in enumerate(chart.points, start=1)}
        return as_inline_svg(figure, hints)


def as_inline_svg(figure: Figure, hints: dict[str, str]) -> str:
    """`hints` show when the pointer rests on the part with that id."""
    svg = saved(figure, "svg").decode()
    for name, hint in hints.items():
        group = f'<g id="{name}">'
        svg = svg.replace(group, f"{group}<title>{html.escape(printable(hint))}</title>")
    return svg[svg.index("<svg") :]


@contextmanager
def drawing(width: float, height: float, settings: dict[str, Any]) -> Iterator[Figure]:
    """A new figure, whatever the user's own settings for Matplotlib are."""
    own: Any = {"svg.fonttype": "none", "text.parse_math": False, "font.size": FONT_SIZE}
    own |= {"text.color": INK, "axes.labelcolor": INK, "axes.edgecolor": FAINT}
    own |= {"xtick.color": FAINT, "ytick.color": FAINT, "svg.hashsalt": "vitedge"}
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(own | settings)
        warnings.filterwarnings("ignore", "Glyph .* missing")  # an SVG's reader draws the text
        yield Figure(figsize=(width / 72, height / 72), dpi=72, facecolor=PAPER)


def saved(figure: Figure, kind: str) -> bytes:
    file = io.BytesIO()
    unsigned = ("Creator", "Date", "Format", "Type") if kind == "svg" else ("Software",)
    figure.savefig(file, format=kind, dpi=144, metadata=dict.fromkeys(unsigned))
    return file.getvalue()


def draw_chart(figure: Figure, chart: Chart, canvas: Canvas, bottom: float) -> None:
    """Across the figure, from `bottom` points up."""
    axes = _plain_axes(figure, canvas, bottom)
    floor = _frame(axes, chart, ticks=canvas.width // 75)
    if len(chart.front) > 1:
        costs, accuracies = zip(*chart.front, strict=True)
        axes.step(costs, accuracies, where="post", color=FAINT, linewidth=1)
    places = [(point.cost, max(point.accuracy or floor, floor)) for point in chart.points]
    for number, (point, place) in enumerate(zip(chart.points, places, strict=True), start=1):
        _mark(axes, point, place, f"point-{number}", has_bar=point in chart.labelled)
    named = [at for at, point in enumerate(chart.points) if point in chart.labelled]
    numbers = map(str, range(1, len(named) + 1))
    texts = [chart.points[at].label for at in named] if canvas.has_room_for_names else [*numbers]
    (left, _), (_, top) = axes.get_xlim(), axes.get_ylim()
    for accuracy in chart.floors:
        axes.axhline(accuracy, color=INK, linestyle="--", linewidth=0.9)
    for cost in chart.limits:
        axes.axvline(cost, color=INK, linestyle="--", linewidth=0.9)
    budgets = [(left, accuracy) for accuracy in chart.floors]
    budgets += [(cost, top) for cost in chart.limits]
    texts = [*map(printable, texts), *["budget"] * len(budgets)]
    labelled = {str(at + 1): places[at] for at in named}
    labelled |= {f"budget-{at}": place for at, place in enumerate(budgets)}
    label_points(axes, labelled, texts, places, _lines(axes, chart))


def _frame(axes: Axes, chart: Chart, ticks: int) -> float:
    """Give the least accuracy that is drawn where it is."""
    known = [point for point in chart.points if point.accuracy is not None]
    sound = [point for point in known if not point.collapsed] or known
    reach = [end for point in sound for end in point.interval or (point.accuracy or 0,)]
    low, high = min([*reach, *chart.floors]), max(reach)
    deepest = min(point.accuracy or 0 for point in known)
    low = min(low, max(deepest, high - DEEPEST))
    margin = max(0.1 * (high - low), 0.25)
    costs = [*(point.cost for point in chart.points), *chart.limits]
    spare = max((max(costs) / min(costs)) ** 0.09, 1.15)
    title = "Top-1" if chart.metric == TOP1 else printable(title_of(chart.metric))
    axes.set(xscale="log", xlabel=f"{chart.cost.axis} (log scale)", ylabel=f"{title} in %")
    axes.set(xlim=(min(costs) / spare, max(costs) * spare), ylim=(low - margin, high + margin))
    left, right = axes.get_xlim()
    # The text of a tick at the very end would be cut off.
    marks = _log_ticks(left, right / (right / left) ** (0.2 / ticks), ticks)
    axes.set_xticks(marks, [f"{mark:g}" for mark in marks])
    axes.xaxis.set_minor_locator(NullLocator())
    levels = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(*axes.get_ylim())
    levels = [level for level in levels if max(low - margin, 0) <= level <= min(high + margin, 100)]
    axes.set_yticks(levels, [f"{level:g}" for level in levels])
    return low - margin / 2


def _log_ticks(low: float, high: float, most: int) -> list[float]:
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    choices = (
        [step for step in MaxNLocator(most - 1).tick_values(low, high) if high / low < 3],
        *(
            [step * 10.0**power for power in decades for step in steps]
            for steps in ((1, 2, 5), (1, 3), (1,))
        ),
    )
    inside = [[float(f"{mark:.3g}") for mark in marks if low <= mark <= high] for marks in choices]
    return next((marks for marks in inside if 1 < len(marks) <= most + 1), inside[-1][::2])


def _mark(axes: Axes, point: Point, place: Place, name: str, has_bar: bool) -> None:
    colour, shape = STYLES[point.role]
    if point.accuracy is None:
        axes.axvline(point.cost, color=colour, linestyle=":", linewidth=1)
        axes.plot(*place, ".", color=colour, gid=name)
        return
    if point.interval and has_bar:
        axes.plot([point.cost] * 2, point.interval, "_-", color=colour, linewidth=1, markersize=5)
    fill, is_cut_off = colour if point.measured else PAPER, place[1] != point.accuracy
    shape = "v" if is_cut_off else shape
    axes.plot(*place, shape, color=colour, markerfacecolor=fill, markersize=8, zorder=3, gid=name)
    if point.recommended:
        axes.plot(*place, "o", color=INK, fillstyle="none", markersize=2 * MARKER + 1, zorder=3)


def _lines(axes: Axes, chart: Chart) -> list[tuple[Place, Place]]:
    """The bars, the front and the budgets, which a label had better not cross."""
    left, right = axes.get_xlim()
    ends = [
        ((p.cost, p.interval[0]), (p.cost, p.interval[1])) for p in chart.labelled if p.interval
    ]
    ends += [((left, floor), (right, floor)) for floor in chart.floors]
    for cheaper, dearer in pairwise(chart.front):
        ends += [(cheaper, (dearer[0], cheaper[1])), ((dearer[0], cheaper[1]), dearer)]
    return ends


def error_curve_svg(gate: GateFigures, budget: Budget, canvas: Canvas) -> str:
    defects, goods, (colour, _) = gate.escapes.total, gate.false_rejects.total, STYLES["compressed"]
    missed = [100 * escapes / defects for escapes, _ in gate.curve]
    rejected = [100 * rejects / goods for _, rejects in gate.curve]
    own = 100 * gate.false_rejects.count / goods, 100 * gate.escapes.count / defects
    limits = 100 * (budget.max_false_rejects or 0), 100 * (budget.max_escape or 0)
    right, top = (
        min(1.15 * max(*x, 1.5 * limit, 1), 102)
        for x, limit in zip(([*rejected, own[0]], [*missed, own[1]]), limits, strict=True)
    )
    with drawing(canvas.width, canvas.height, {"svg.hashsalt": f"errors-{canvas.name}"}) as figure:
        axes = _plain_axes(figure, canvas)
        axes.add_patch(Rectangle((0, 0), *limits, color=colour, alpha=0.2, linewidth=0))
        axes.step([*rejected, right], [*missed, 0], where="post", color=colour, linewidth=1.5)
        axes.plot(*own, "o", color=colour, markersize=7, clip_on=False)
        axes.plot(
            *own, "o", color=INK, fillstyle="none", markersize=15, clip_on=False, gid="threshold"
        )
        # The curve falls, so above the point's right is clear of it.
        is_right, is_high = own[0] > 0.7 * right, own[1] > 0.9 * top
        offset = -12 if is_right else 12, -20 if is_high else 12
        side = "right" if is_right else "left"
        axes.annotate("threshold", own, offset, textcoords="offset points", ha=side)
        axes.set(xlabel="Rejected good parts in %", ylabel="Missed defects in %")
        axes.set(xlim=(-right / 50, right), ylim=(-top / 40, top))
        hint = f"It {describe_errors(gate)}."
        return as_inline_svg(figure, {"threshold": hint})


def scores_svg(found: AnomalyFigures, gate: GateFigures, canvas: Canvas) -> str:
    """The two distributions, each as shares of its own images."""
    kinds = "good parts", "defects" if gate.escapes.total else "synthetic defects"
    colours = STYLES["compressed"][0], STYLES["baseline"][0]
    with drawing(canvas.width, canvas.height, {"svg.hashsalt": f"scores-{canvas.name}"}) as figure:
        axes = _plain_axes(figure, canvas)
        for counts, kind, colour in zip((found.good, found.defects), kinds, colours, strict=True):
            shares = 100 * np.array(counts) / sum(counts)
            axes.stairs(shares, found.edges, fill=True, color=colour, alpha=0.5, label=kind)
        axes.axvline(-gate.threshold, color=INK, linestyle="--", label="threshold", gid="limit")
        axes.legend(frameon=False, fontsize=FONT_SIZE - 1)
        axes.set(xlabel="Anomaly score", ylabel="Images in %")
        return as_inline_svg(figure, {"limit": f"It {describe_errors(gate)}."})


def _plain_axes(figure: Figure, canvas: Canvas, bottom: float = 0) -> Axes:
    width, height = canvas.width - LEFT - EDGE, canvas.height - BOTTOM - EDGE
    across, up = figure.bbox.size
    axes = figure.add_axes((LEFT / across, (bottom + BOTTOM) / up, width / across, height / up))
    axes.set(axisbelow=True, facecolor=PAPER)
    axes.locator_params(nbins=5)
    axes.tick_params(labelsize=FONT_SIZE - 1, length=0)
    axes.grid(color=GRID)
    axes.spines[["top", "right"]].set_visible(False)
    return axes
