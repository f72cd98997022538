"""Results as plain text and tables on stdout."""

import io
import json
import os
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from vitedge.measure.comparison import Comparison
from vitedge.measure.results import (
    INSPECTION_PAGE,
    Evaluation,
    Inspection,
    Results,
    Sustained,
    Timing,
    Variant,
)
from vitedge.measure.verdict import describe_interval
from vitedge.report import cells
from vitedge.report.cells import ABSENT, COLUMNS, Table, describe_engine, figure, milliseconds
from vitedge.report.comparison_page import class_changes, comparison_notes, describe_answer, kind_of
from vitedge.report.privacy import private_twin
from vitedge.report.summary import (
    block_table,
    class_table,
    describe_anomaly,
    describe_gate,
    describe_model,
    describe_search,
    describe_unknown,
    has_pixels,
)
from vitedge.support.messages import is_worker, log, printable
from vitedge.tasks.figures import TOP1, ClassFigures
from vitedge.tasks.metrics import title_of

FIRST = "precision", *cells.ACCURACY_COLUMNS
SHOWN = (*FIRST, "drop", "p50 ms", "speed", "file MB", "watts", "mJ/image", "RAM MB")
GATED = (*FIRST, "missed", "rejected", "p50 ms", "speed", "file MB", "watts")
UNTIMED = (*FIRST, "drop", "agrees %", "missed", "rejected", "file MB", "GMACs")
# These give way, in this order, before a name is folded.
SPARE_COLUMNS = ("RAM MB", "p90 ms", "images/s", "file MB")
MAX_CHANGES = 10
# More columns of the confusion matrix would not fit a line.
MAX_CLASSES = 10
WIDEST, GAP = 80, 2


def print_table(table: Table, console: Console | None = None) -> None:
    """In a pipe each row is whole. A terminal parts a word only to keep within 80 columns."""
    console = console or _console()
    lines = [[*map(printable, line)] for line in (table.headings, *table.texts)]
    longest_name, *widths = (max(map(cell_len, column)) for column in zip(*lines, strict=True))
    longest_word = max(cell_len(word) for line in lines for word in line[0].split())
    rest = sum(width + GAP for width in widths)
    fits = (longest_word if console.is_terminal else longest_name) + rest <= console.width
    needed = min(longest_name + rest, WIDEST) if console.is_terminal else longest_name + rest
    drawn = rich.table.Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        width=None if fits else needed,
    )
    (first, *others), *rows = lines
    drawn.add_column(first, overflow="fold")
    for heading in others:
        drawn.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        drawn.add_row(*map(Text, row))
    console.print(drawn, crop=False)


def print_text(*paragraphs: str) -> None:
    """Wrapped at words on a terminal; one line each in a pipe, for scripts to read."""
    console = Console()
    for paragraph in map(printable, paragraphs):
        wrapped = textwrap.fill(
            paragraph, console.width, break_long_words=False, break_on_hyphens=False
        )
        print(wrapped if console.is_terminal else paragraph)


def print_wrapped(*paragraphs: str) -> None:
    """Within 80 columns, in a pipe too."""
    console = _console()
    for paragraph in map(printable, paragraphs):
        for line in Text(paragraph).wrap(console, console.width, overflow="fold"):
            print(line.plain.rstrip())


def print_results(results: Results, out: Path) -> None:
    variants, best = results.variants, results.picked
    if _are_listed(best.classes) or results.budget.max_class_drop is not None:
        _print_classes(best.classes, f"These are the classes in {best.name}." * bool(variants[1:]))
    print_table(brief_table(variants))
    print_wrapped("", *cells.notes(variants))
    if best.gate:
        print_wrapped(f"{best.name}: {describe_gate(best.gate)}")
    if best.anomaly:
        print_wrapped(describe_anomaly(best.anomaly))
    if best.unknown:
        print_wrapped(f"{best.name}: {describe_unknown(best.unknown)}")
    print_wrapped(f"Made for {results.target}.")
    if results.data:
        where = cells.describe_conditions(results.conditions, results.batch_size)
        print_wrapped(f"{results.data.scoring_images} test images. {where}")
    print_wrapped(*describe_search(results))
    print_text(f"Bundle: {out / 'bundle'}")
    is_worth_naming = best.name == results.recommended and (best.role != "reference" or best.gate)
    if is_worth_naming and best.name != results.chosen and best.bundle:
        print_text(f"Recommended: {out / best.bundle}")
    _print_page("Report", out / "report.html")
    print_wrapped("", results.verdict)


def print_comparison(found: Comparison, out: Path | str | None, names_images: bool) -> None:
    if table := class_changes(found, MAX_CLASSES):
        print_table(table)
        print_wrapped(*filter(None, [table.caption]), "")
    if found.changed:
        print_wrapped(f"Changed answers: {len(found.changed)}.")
        for each in found.changed[: MAX_CHANGES * names_images]:
            old = describe_answer(each.old, each.old_passed)
            new = describe_answer(each.new, each.new_passed)
            print_text(f"  {each.path}: {kind_of(each).lower()}, {old} -> {new}")
        more = len(found.changed) > MAX_CHANGES
        print_wrapped(*(["  --json lists them all."] if more else []), "")
    print_table(brief_table([found.old, found.new]))
    print_text("", *comparison_notes(found))
    print_wrapped(cells.describe_conditions(found.conditions, 1))
    if out:
        _print_page("Report", Path(out))
    print_wrapped("", found.verdict)


def _print_page(title: str, page: Path) -> None:
    print_text(f"{title}: {page}")
    if (twin := private_twin(page)).exists():
        print_text(f"With your images and paths: {twin}")


def print_inspection(found: Inspection, out: Path | None) -> None:
    print_wrapped(*describe_model(found))
    if found.blocks:
        print_wrapped("")
        print_table(block_table(found))
    if worst := max(found.outliers, key=lambda each: each.ratio, default=None):
        print_wrapped(
            "",
            f"On {found.images} images, the input of {worst.layer} has the worst outliers, at "
            f"{worst.ratio:.0f} times its root mean square.",
        )
    if out:
        print_text("")
        _print_page("Page", out / INSPECTION_PAGE)


def print_evaluation(evaluation: Evaluation) -> None:
    if _are_listed(evaluation.classes):
        _print_classes(evaluation.classes)
    if evaluation.gate:
        print_text(describe_gate(evaluation.gate))
    if evaluation.anomaly:
        print_text(describe_anomaly(evaluation.anomaly))
    if evaluation.unknown:
        print_text(describe_unknown(evaluation.unknown))
    print_text(describe_evaluation(evaluation))
    if evaluation.passed_on is not None:
        print_text(f"The quick stage passed {evaluation.passed_on:.1%} of them on to the last.")
    if video := evaluation.video:
        speed = f", at {video.fps:.1f} frames a second with decoding" if video.fps else ""
        print_text(f"By frame, top-1 {video.frame_top1:.2f}% on {video.frames} frames{speed}.")


def describe_evaluation(found: Evaluation) -> str:
    others = {} if found.metric == TOP1 else found.metrics
    also = [f"{title_of(name)} {others[name]:.2f}%" for name in others if name != found.metric]
    also += [f"top-5 {found.top5:.2f}%"] if cells.has_top5(found) else []
    assert found.accuracy_ci
    own = f"{title_of(found.metric)} {found.accuracy:.2f}% ({describe_interval(found.accuracy_ci)})"
    return ", ".join([own, *also, f"on {found.images} {'clips' if found.video else 'images'}."])


def print_timings(timings: Sequence[Timing]) -> None:
    print_table(_fitted([_record(timing, cells.TIMING_COLUMNS) for timing in timings]))
    first = timings[0]
    print_text(
        "",
        cells.describe_conditions(first.conditions, first.batch_size),
        f"{first.runs} runs each, in turns, without preprocessing.",
        *(_describe_speedup(each, first) for each in timings[1:]),
        *cells.describe_stages(timings),
        *cells.describe_rails(timing.power for timing in timings),
        *(describe_engine(each.name, each.built_engine) for each in timings if each.built_engine),
    )
    if loop := first.sustained:
        rate = f"{loop.rate:g} a second" if loop.rate else "flat out"
        deadline = f", each due in {loop.deadline_ms:.1f} ms" if loop.deadline_ms else ""
        print_text(
            "",
            f"Frame to decision, with preprocessing, over {loop.seconds:.0f} s: frames of "
            f"{loop.frame_size[0]} x {loop.frame_size[1]}, {rate}{deadline}.",
            "",
        )
        loops = [_loop_cells(each.name, each.sustained) for each in timings if each.sustained]
        print_table(_fitted(loops))


def _describe_speedup(timing: Timing, first: Timing) -> str:
    interval = f" ({describe_interval(timing.speedup_ci)})" if timing.speedup_ci else ""
    return f"{timing.name} runs at {timing.speedup:.2f}x the speed of {first.name}{interval}."


def describe_results(results: Results) -> str:
    """The table and the verdict."""
    console = Console(
        width=WIDEST, color_system=None, file=(text := io.StringIO()), force_jupyter=False
    )
    print_table(brief_table(results.variants), console)
    count = len(results.warnings)
    said = [*cells.notes(results.variants), results.verdict]
    said += [f"Read its {count} `warnings` first."] if count else []
    lines = [line.rstrip() for line in text.getvalue().splitlines()]
    return "\n".join([*lines, "", *(textwrap.fill(printable(each), WIDEST) for each in said)])


def brief_table(variants: list[Variant]) -> Table:
    timed = GATED if any(variant.gate for variant in variants) else SHOWN
    shown = cells.filled_columns(variants, timed if variants[0].latency_ms else UNTIMED)
    return _fitted([_record(variant, shown) for variant in variants])


def _console() -> Console:
    plain = bool(os.environ.get("NO_COLOR"))
    return Console(width=min(Console().width, WIDEST), color_system=None if plain else "auto")


def _are_listed(classes: list[ClassFigures]) -> bool:
    return len(classes) <= MAX_CLASSES or has_pixels(classes)


def _print_classes(classes: list[ClassFigures], whose: str = "") -> None:
    if classes:
        table = class_table(classes, MAX_CLASSES)
        print_table(table)
        print_wrapped(f"{whose} {table.caption}".strip(), "")


def _fitted(records: list[dict[str, str]]) -> Table:
    shown = [name for name in records[0] if any(record[name] != ABSENT for record in records)]
    widths = {name: max(len(name), *(len(record[name]) for record in records)) for name in shown}
    for name in SPARE_COLUMNS:
        if name in shown and sum(widths[each] + GAP for each in shown) - GAP > WIDEST:
            shown.remove(name)
    return Table(shown, [[record[name] for name in shown] for record in records])


def _record(row: Variant | Timing, columns: Iterable[str]) -> dict[str, str]:
    return {"model": row.name} | {name: COLUMNS[name](row) for name in columns}


def _loop_cells(name: str, loop: Sustained) -> dict[str, str]:
    times = loop.frame_to_decision_ms
    return {
        "model": name,
        "p50 ms": milliseconds(times["p50"]),
        "p99 ms": milliseconds(times["p99"]),
        "max ms": milliseconds(times["max"]),
        "missed": figure(loop.missed, f"{{}}/{loop.frames}"),
        "MB grown": figure(loop.memory_growth_mb, "{:.1f}"),
        "slow-down": f"{loop.slowdown:.2f}x",
        "peak C": figure(loop.peak_temperature_c, "{:.0f}"),
    }


def print_json(found: Any) -> None:
    print(json.dumps(found, default=lambda record: record.model_dump(mode="json")))


def show_results(results: Results, out: Path) -> bool:
    """With their warnings. Say whether the budget was missed."""
    if is_worker():
        return False
    for warning in results.warnings:
        log.warning(warning)
    print_results(results, out)
    return results.budget.met is False
