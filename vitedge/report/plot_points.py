"""What a plot of accuracy against some cost shows, apart from how it is drawn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vitedge.measure.recommendation import obstacle
from vitedge.measure.results import Results, Role, Variant, typical_ms, varies_by_image
from vitedge.measure.verdict import rival_baseline
from vitedge.tasks.figures import TOP1, Interval
from vitedge.tasks.metrics import title_of

MAX_LABELLED = 12


@dataclass(frozen=True)
class Cost:
    title: str
    axis: str
    unit: str
    of: Callable[[Variant], float | None]


LATENCY = Cost("Latency", "Median latency in ms", "ms", typical_ms)
COSTS = (
    LATENCY,
    Cost("Size", "File size in MB", "MB", lambda v: v.size_mb),
    Cost("Memory", "Peak RAM in MB", "MB", lambda v: v.peak_memory_mb),
    Cost("GPU memory", "GPU memory in MB", "MB", lambda v: v.gpu_memory_mb),
    Cost(
        "Energy",
        "Millijoules an image",
        "mJ",
        lambda v: getattr(v.power, "millijoules_per_image", None),
    ),
)


@dataclass(frozen=True)
class Point:
    """With no `accuracy` it was only timed. One that is not `measured` has a published figure.

    The verdict speaks of one that `is_key`.
    """

    name: str
    label: str
    role: Role
    cost: float
    accuracy: float | None
    interval: Interval | None
    measured: bool
    collapsed: bool
    recommended: bool
    is_key: bool


@dataclass(frozen=True)
class Chart:
    """`floors` and `limits` are budgets: the least accuracy, and the most cost."""

    cost: Cost
    points: list[Point]
    floors: list[float]
    limits: list[float]
    metric: str = TOP1

    @property
    def labelled(self) -> list[Point]:
        """Among many points a label would sit by the wrong one, so only the key ones get any."""
        key = sorted((x for x in self.points if x.is_key), key=lambda each: not each.recommended)
        return self.points if len(self.points) <= MAX_LABELLED else key[:MAX_LABELLED]

    def describe(self, point: Point) -> str:
        accuracy = (
            "" if point.accuracy is None else f"{point.accuracy:.2f}% {title_of(self.metric)}, "
        )
        return f"{point.name}: {accuracy}{point.cost:.3g} {self.cost.unit}"

    @property
    def front(self) -> list[tuple[float, float]]:
        """The measured points that no other beats on both counts, from the cheapest."""
        measured = sorted(
            (each.cost, -each.accuracy)
            for each in self.points
            if each.measured and each.accuracy is not None and not each.collapsed
        )
        front: list[tuple[float, float]] = []
        for cost, negated in measured:
            if not front or -negated > front[-1][1]:
                front.append((cost, -negated))
        return front


def charts(runs: Sequence[tuple[str, Results]]) -> list[Chart]:
    """One for each cost that was measured. Each run comes with a prefix for its labels."""
    found = []
    for cost in COSTS:
        points = [
            _point(prefix, variant, value, results, is_paired=len(runs) == 1)
            for prefix, results in runs
            for variant in results.variants
            if 0 < (value := cost.of(variant) or 0) < math.inf
        ]
        floors = {floor for _, results in runs if (floor := _floor(results)) is not None}
        limits = {results.budget.max_latency for _, results in runs if cost is LATENCY}
        if any(point.accuracy is not None for point in points):
            found.append(
                Chart(cost, points, sorted(floors), sorted(filter(None, limits)), runs[0][1].metric)
            )
    return found


def _floor(results: Results) -> float | None:
    accuracy, max_drop = results.variant(results.reference).accuracy, results.budget.max_drop
    return None if accuracy is None or max_drop is None else accuracy - max_drop


def _point(prefix: str, variant: Variant, cost: float, results: Results, is_paired: bool) -> Point:
    """Within one run, the interval that decides is the paired one, around the reference."""
    accuracy, interval = variant.accuracy, variant.accuracy_ci
    if is_paired and len(results.variants) > 1:
        interval = None
        if accuracy is not None and variant.drop_ci and variant.name != results.reference:
            before = accuracy + (variant.drop or 0)
            interval = max(before - variant.drop_ci[1], 0), min(before - variant.drop_ci[0], 100)
    is_measured = accuracy is not None
    remark = " (hurt by INT8)" if variant.collapsed else ""
    remark += " (mean)" if varies_by_image(variant) else ""
    if not is_measured:
        accuracy = variant.published_top1
        remark = " (not scored)" if accuracy is None else " (published)"
    is_fit = results.decision != "ship-nothing" and not obstacle(variant, results.budget)
    return Point(
        name=prefix + variant.name + remark,
        label=shortened(prefix + variant.name) + remark,
        role=variant.role,
        cost=cost,
        accuracy=accuracy,
        interval=interval,
        measured=is_measured,
        collapsed=variant.collapsed,
        recommended=variant.name == results.recommended and is_fit,
        is_key=variant.role != "baseline" or variant in (results.picked, rival_baseline(results)),
    )


def shortened(name: str, most: int = 34) -> str:
    """In the middle, as names differ at their ends."""
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"
