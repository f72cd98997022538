"""Results as plain text and tables on stdout."""

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from vitedge.errors import printable
from vitedge.measure.results import Evaluation, Results, Timing
from vitedge.report.cells import COLUMNS, describe_conditions, figure, notes

SHOWN = ("top-1", "drop", "p50 ms", "speed", "file MB", "RAM MB")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    first, *rest = headings
    columns = [Column(heading, justify="right", no_wrap=True) for heading in rest]
    table = Table(
        Column(first, overflow="fold"),
        *columns,
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console().print(table)


def print_text(*paragraphs: str) -> None:
    """Wrapped at words on a terminal; one line each in a pipe, for scripts to read."""
    console = Console()
    for paragraph in map(printable, paragraphs):
        wrapped = textwrap.fill(
            paragraph, console.width, break_long_words=False, break_on_hyphens=False
        )
        print(wrapped if console.is_terminal else paragraph)


def print_results(results: Results, out: Path) -> None:
    variants = results.variants
    print_table(
        ("model", *SHOWN),
        ([variant.name, *(COLUMNS[name](variant) for name in SHOWN)] for variant in variants),
    )
    print_text("", *notes(variants))
    if results.data:
        where = describe_conditions(results.conditions, results.batch_size)
        print_text(f"{results.data.scoring_images} images scored. {where}")
    print_text(f"Bundle: {out / 'bundle'}", f"Report: {out / 'report.html'}", "", results.verdict)


def print_evaluation(evaluation: Evaluation) -> None:
    low, high = evaluation.top1_ci
    print_text(
        f"top-1 {evaluation.top1:.2f}% (95% interval {low:.2f} to {high:.2f}), "
        f"top-5 {evaluation.top5:.2f}%, on {evaluation.images} images."
    )


def print_timings(timings: Sequence[Timing]) -> None:
    def row(timing: Timing) -> list[str]:
        latency = timing.latency_ms
        values = (latency.p50, latency.p90, latency.p99, timing.throughput, timing.size_mb)
        cells = [figure(value, "{:.1f}") for value in values]
        return [timing.name, *cells, figure(timing.peak_memory_mb, "{:.0f}")]

    headings = ("model", "p50 ms", "p90 ms", "p99 ms", "images/s", "file MB", "RAM MB")
    print_table(headings, map(row, timings))
    where = describe_conditions(timings[0].conditions, timings[0].batch_size)
    print_text("", where, f"{timings[0].runs} runs each, in turns, without preprocessing.")
