"""Runs as a single file of each kind, by its ending."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib import font_manager

from vitedge.measure.results import RESULTS_FILE, Variant
from vitedge.pipeline.run_folder import REPORT_FILE
from vitedge.report.groups import Group, Run, describe_differences, grouped
from vitedge.report.plots import KEY, WIDE, draw_chart, drawing, is_wide, saved
from vitedge.report.run_page import render_page, render_runs
from vitedge.runtime.inputs.files import is_bundle
from vitedge.support.files import staged
from vitedge.support.messages import InputError, first_line, log, printable
from vitedge.tasks.metrics import COSINE
from vitedge.version import __version__

# Tried in turn for each character, where they are installed.
FONTS = (
    "DejaVu Sans",
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Source Han Sans SC",
    "WenQuanYi Zen Hei",
    "WenQuanYi Micro Hei",
    "Droid Sans Fallback",
    "PingFang SC",
    "Arial Unicode MS",
    "Microsoft YaHei",
)
LINE, SMALL, MARGIN = 15, 10, 12
FORMAT_VERSION = 1
FORMULA_STARTS = "=", "+", "-", "@"
# Whatever could start emphasis, a link, HTML, maths, an emoji or another cell.
MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|$&~#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def check_out_file(out: Path, endings: Collection[str], inputs: Sequence[Path]) -> None:
    """`inputs` are files that are read, and folders of models."""
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file, such as {out / 'report.html'}.")
    if out.suffix.lower() not in endings:
        raise InputError(f"--out {out} says no format. End it in {', '.join(endings)}.")
    existing = next(folder for folder in out.absolute().parents if folder.exists())
    if not existing.is_dir():
        raise InputError(f"--out {out} cannot be written: {existing} is a file. Choose another.")
    real, read = out.resolve(), [path.resolve() for path in inputs]
    is_of_a_model = real.parent in read and (
        real.name == REPORT_FILE or (real.parent / "config.json").exists()
    )
    is_of_a_run = out.name == RESULTS_FILE or any(map(is_bundle, real.parents[:3]))
    if out.exists() and (real in read or is_of_a_model or is_of_a_run):
        raise InputError(
            f"--out {out} is an input or part of a run, and would be lost. Choose another."
        )


def write_out_file(out: Path, content: bytes) -> None:
    try:
        with staged(out) as staging:
            staging.write_bytes(content)
    except OSError as error:
        raise InputError(
            f"--out {out} cannot be written ({first_line(error)}). Choose another."
        ) from error


def figure_file(groups: Sequence[Group], kind: str) -> bytes:
    plotted = [(group, group.charts[0]) for group in groups if group.charts]
    if not plotted:
        raise InputError("None of these runs measured accuracy, so there is nothing to plot.")
    installed = set(font_manager.get_font_names())
    fonts = [font for font in FONTS if font in installed]
    legible = _spelled_out(fonts) if kind == "png" else printable
    panels = []
    for group, chart in plotted:
        points = [replace(point, label=legible(point.label)) for point in chart.points]
        unnamed = [x for x in chart.points if x not in chart.labelled]
        key = legible(";  ".join(map(chart.describe, unnamed)))
        below = [*(_wrapped(key) if key else ()), KEY]
        panels.append((_wrapped(legible(group.label)), replace(chart, points=points), below))
    top = sum(
        WIDE.for_chart(chart).height + LINE * (len(above) + len(below) + 2)
        for above, chart, below in panels
    )
    whole = top
    with drawing(WIDE.width, whole, {"font.family": [*fonts, "sans-serif"]}) as figure:

        def write(lines: list[str]) -> None:
            nonlocal top
            for line in lines:
                top -= LINE
                figure.text(MARGIN / WIDE.width, top / whole, line, fontsize=SMALL)

        for above, chart, below in panels:
            write(above)
            top -= WIDE.for_chart(chart).height + LINE // 3
            draw_chart(figure, chart, WIDE.for_chart(chart), top)
            write(below)
            top -= 2 * LINE - LINE // 3
        return saved(figure, kind)


def _wrapped(text: str) -> list[str]:
    mean_width = SMALL * sum(1.05 if is_wide(char) else 0.68 for char in text) / len(text)
    return textwrap.wrap(text, int((WIDE.width - 2 * MARGIN) / mean_width))


def _spelled_out(fonts: list[str]) -> Callable[[str], str]:
    """A character that no font here has becomes its code, and not an empty box."""
    faces = (font_manager.get_font(font_manager.findfont(font)) for font in fonts)
    known = {chr(code) for face in faces for code in face.get_charmap()}

    def spell(text: str) -> str:
        spelled = "".join(char if char in known else ascii(char)[1:-1] for char in printable(text))
        if spelled != printable(text):
            log.warning(
                "No font here has all of '%s'. Write an SVG, or install Noto Sans CJK.", text
            )
        return spelled

    return spell


def _html(runs: Sequence[Run], images: bool) -> bytes:
    if len(runs) > 1:
        return render_runs(grouped(runs)).encode()
    return render_page(runs[0].results, runs[0].folder if images else None).encode()


def _markdown(runs: Sequence[Run], images: bool) -> bytes:
    groups = grouped(runs)
    parts = [_escaped(each) for each in [describe_differences(groups)] if each]
    for group in groups:
        table = group.table
        rule = [":--"] * table.text_columns + ["--:"] * (len(table.headings) - table.text_columns)
        first, *rest = ([*map(_escaped, row)] for row in (table.headings, *table.texts))
        verdicts = (
            f"- **{_escaped(name).strip()}** ({_escaped(run.results.model)}, "
            f"{_escaped(run.results.conditions.engine)}): {_escaped(run.results.verdict)}"
            + "".join(f" Warning: {_escaped(warning)}" for warning in run.results.warnings)
            for name, run in zip(group.names, group.runs, strict=True)
        )
        parts.append(f"## {_escaped(group.label)}")
        parts += [f"**{_escaped(group.winner)}**"] if group.winner else []
        parts.append("\n".join(verdicts))
        parts.append("\n".join(f"| {' | '.join(row)} |" for row in (first, rule, *rest)))
        parts += [f"Note: {_escaped(note)}" for note in (*group.notes, table.caption) if note]
    return ("\n\n".join(parts) + "\n").encode()


def _escaped(text: str) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text))


def _csv(runs: Sequence[Run], images: bool) -> bytes:
    """With a byte order mark, without which Excel misreads all but ASCII."""
    rows = [
        _row(number, group, run, variant)
        for number, group in enumerate(grouped(runs), start=1)
        for run in group.runs
        for variant in run.results.variants
    ]
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]))
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return file.getvalue().encode("utf-8-sig")


def _row(number: int, group: Group, run: Run, variant: Variant) -> dict[str, Any]:
    results, where = run.results, run.results.conditions
    row: dict[str, Any] = {"group": number, "run": run.name, "model": results.model}
    row |= {key: getattr(variant, key) for key in ("name", "role", "precision", "accuracy_source")}
    row["recommended"] = variant.name == results.recommended
    for key in ("top1", "drop"):
        low, high = getattr(variant, f"{key}_ci") or (None, None)
        row |= {key: getattr(variant, key), f"{key}_low": low, f"{key}_high": high}
    row |= {f"{key}_ms": getattr(variant.latency_ms, key, None) for key in ("p50", "p90", "p99")}
    plain = "speedup", "throughput", "top5", "agreement", "published_top1", "collapsed", "size_mb"
    plain_too = "peak_memory_mb", "gpu_memory_mb", "parameters", "gmacs_exported"
    row |= {key: getattr(variant, key) for key in (*plain, *plain_too)}
    row |= {key: getattr(variant.power, key, None) for key in ("watts", "millijoules_per_image")}
    row |= {"target": results.target, "engine": where.engine, "device": where.device}
    row |= {"power_mode": where.board and where.board.power_mode, "threads": where.threads}
    row |= {"images": results.data and results.data.scoring_images}
    row |= {"conditions": group.label, "note": variant.note, "source": variant.source}
    row["mean_ms"] = variant.latency_ms and variant.latency_ms.mean
    row |= variant.stage_figures()
    low, high = variant.speedup_ci or (None, None)
    row |= {"speedup_low": low, "speedup_high": high, "metric": variant.metric}
    low, high = variant.accuracy_ci or (None, None)
    row |= {"accuracy": variant.accuracy, "accuracy_low": low, "accuracy_high": high}
    row["cosine"], gate = variant.metrics.get(COSINE.name), variant.gate
    row["escape_rate"] = gate.escapes.rate if gate else None
    row["false_reject_rate"] = gate.false_rejects.rate if gate else None
    return row | {"decision": results.decision}


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text


def _json(runs: Sequence[Run], images: bool) -> bytes:
    galleries = dict.fromkeys(("mistakes", "caught", "segmented"), True)
    pictured: Any = {"variants": {"__all__": {"analysis": {"flips", "token_maps"}, **galleries}}}
    left_out = None if images else pictured
    groups = [
        {
            "label": group.label,
            "winner": group.winner,
            "runs": [
                {"run": run.name, **run.results.model_dump(mode="json", exclude=left_out)}
                for run in group.runs
            ],
        }
        for group in grouped(runs)
    ]
    report = {"format_version": FORMAT_VERSION, "vitedge_version": __version__, "groups": groups}
    return (json.dumps(report, indent=1) + "\n").encode()


FORMATS: dict[str, Callable[[Sequence[Run], bool], bytes]] = {
    ".html": _html,
    ".md": _markdown,
    ".csv": _csv,
    ".json": _json,
    ".png": lambda runs, _: figure_file(grouped(runs), "png"),
    ".svg": lambda runs, _: figure_file(grouped(runs), "svg"),
}
