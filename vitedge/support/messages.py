"""What the user is told: errors, warnings, and progress with the time left."""

import difflib
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from vitedge.runtime.errors import InputError, VitedgeError, encodable, first_line, log, printable

__all__ = ["InputError", "VitedgeError", "encodable", "first_line", "log", "printable"]

Item = TypeVar("Item")

SECONDS_BEFORE_FIRST_LINE = 3
SECONDS_BETWEEN_LINES = 20


def suggestion(name: str, known: Iterable[str]) -> str:
    """' Did you mean X?', or nothing when no known name is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def is_worker() -> bool:
    """Under `torchrun`, only the first process speaks and writes."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and os.environ.get("RANK", "0") != "0"


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Those logged within the block, for the results to hold, even if the user shows none."""
    warnings, own_level, shown = list[str](), log.level, log.getEffectiveLevel()

    def record(entry: logging.LogRecord) -> bool:
        if entry.levelno >= logging.WARNING and entry.getMessage() not in warnings:
            warnings.append(entry.getMessage())
        return entry.levelno >= shown

    log.filters.insert(0, record)
    log.setLevel(own_level if shown <= logging.WARNING else logging.WARNING)
    try:
        yield warnings
    finally:
        log.setLevel(own_level)
        log.removeFilter(record)


@contextmanager
def silenced() -> Iterator[None]:
    """For an attempt whose messages would only be about something that is then not used."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def track(
    items: Iterable[Item], description: str, unit: str, total: int | None = None, step: int = 1
) -> Iterator[Item]:
    """Yield `items`, showing progress when the `vitedge` logger is at INFO or below.

    Each item is a `step` towards the `total`, which counts in the `unit`.
    """
    if total is None and isinstance(items, Sized):
        total = len(items)
    if not total or not log.isEnabledFor(logging.INFO):
        return iter(items)
    show = _with_bar if sys.stderr.isatty() else _with_lines
    return show(items, description, unit, total, step)


def _with_bar(
    items: Iterable[Item], description: str, unit: str, total: int, step: int
) -> Iterator[Item]:
    title = TextColumn("{task.description}", markup=False)
    counted = MofNCompleteColumn(), TextColumn(f"{unit},")
    columns = title, BarColumn(), *counted, TimeRemainingColumn(), TextColumn("left")
    # Drawn between items only: a drawing thread would disturb what is being timed.
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
    with bar:
        task = bar.add_task(description, total=total)
        drawn = time.monotonic()
        for item in items:
            yield item
            bar.advance(task, min(step, bar.tasks[0].remaining or 0))
            if time.monotonic() - drawn > 0.2:
                bar.refresh()
                drawn = time.monotonic()


def _with_lines(
    items: Iterable[Item], description: str, unit: str, total: int, step: int
) -> Iterator[Item]:
    started = time.monotonic()
    next_line = started + SECONDS_BEFORE_FIRST_LINE
    for done, item in zip(count(step, step), items):
        yield item
        now = time.monotonic()
        if now >= next_line and done < total:
            left = timedelta(seconds=round((now - started) / done * (total - done)))
            log.info("  %s: %d/%d %s, %s left", description, done, total, unit, left)
            next_line = now + SECONDS_BETWEEN_LINES
