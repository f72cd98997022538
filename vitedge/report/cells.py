"""How each figure of a variant is written, the same in every view."""

from collections.abc import Callable

from vitedge.measure.results import Variant
from vitedge.targets.base import Conditions

ABSENT = "-"
PUBLISHED_NOTE = (
    "* Published for all 50,000 ImageNet validation images; not measured here, and never used in "
    "the verdict."
)


def figure(value: float | None, form: str) -> str:
    return ABSENT if value is None else form.format(value)


def _top1(variant: Variant) -> str:
    if variant.accuracy_source == "published":
        return figure(variant.published_top1, "{:.2f}*")
    return figure(variant.top1, "{:.2f}")


def _drop_interval(variant: Variant) -> str:
    if variant.drop_ci is None or variant.role == "reference":
        return ABSENT
    return "{:.2f} to {:.2f}".format(*variant.drop_ci)


def _latency(percentile: str) -> Callable[[Variant], str]:
    return lambda variant: figure(getattr(variant.latency_ms, percentile, None), "{:.1f}")


COLUMNS: dict[str, Callable[[Variant], str]] = {
    "top-1": _top1,
    "top-5": lambda variant: figure(variant.top5, "{:.2f}"),
    "drop": lambda variant: figure(variant.drop, "{:.2f}"),
    "95% interval": _drop_interval,
    "agrees %": lambda variant: figure(variant.agreement, "{:.1f}"),
    "p50 ms": _latency("p50"),
    "p90 ms": _latency("p90"),
    "p99 ms": _latency("p99"),
    "speed": lambda variant: figure(variant.speedup, "{:.2f}x"),
    "images/s": lambda variant: figure(variant.throughput, "{:.1f}"),
    "file MB": lambda variant: figure(variant.size_mb, "{:.1f}"),
    "RAM MB": lambda variant: figure(variant.peak_memory_mb, "{:.0f}"),
    "GMACs": lambda variant: figure(variant.gmacs_exported, "{:.2f}"),
}


def notes(variants: list[Variant]) -> list[str]:
    """What the table cannot say, with each remark once."""
    names: dict[str, list[str]] = {}
    for variant in variants:
        if variant.note:
            names.setdefault(variant.note, []).append(variant.name)
    lines = [f"{', '.join(some)}: {note}" for note, some in names.items()]
    if any(variant.accuracy_source == "published" for variant in variants):
        lines.append(PUBLISHED_NOTE)
    return lines


def describe_conditions(conditions: Conditions, batch_size: int) -> str:
    features = f" ({', '.join(conditions.features)})" if conditions.features else ""
    threads = f"{conditions.threads} thread{'s' * (conditions.threads > 1)}"
    return f"{conditions.engine} on {conditions.device}{features}, {threads}, batch {batch_size}."
