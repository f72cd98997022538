"""Runs as a file of each kind, by its ending."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from vitedge.measure.results import Variant
from vitedge.outputs.metrics import COSINE
from vitedge.report.groups import Group, Run, describe_differences, grouped
from vitedge.report.plots.figure_file import figure_file
from vitedge.report.run_page import embedded_from, render_page, render_runs
from vitedge.support.errors import printable
from vitedge.version import __version__

FORMAT_VERSION = 1
FORMULA_STARTS = "=", "+", "-", "@"
# Whatever could start emphasis, a link, HTML, maths, an emoji or another cell.
MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|$&~#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def _html(runs: Sequence[Run], images: bool) -> bytes:
    if len(runs) > 1:
        return render_runs(grouped(runs)).encode()
    return render_page(runs[0].results, embedded_from(runs[0].folder) if images else None).encode()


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
    row |= {key: getattr(variant.cascade, key, None) for key in ("passed_on", "worst_ms")}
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
    pictured: Any = {
        "variants": {"__all__": {"analysis": {"flips", "token_maps"}, "mistakes": True}}
    }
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
