"""What several commands print. The views are imported late, so that `--help` is quick."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from typer import Exit

import vitedge

MISSED_BUDGET = 3


def show_results(results: vitedge.Results, out: Path) -> None:
    """A missed budget then ends the command."""
    from vitedge.report.terminal import print_results
    from vitedge.support.progress import is_worker, log

    if is_worker():
        return
    for warning in results.warnings:
        log.warning(warning)
    print_results(results, out)
    if results.budget.met is False:
        raise Exit(MISSED_BUDGET)


def print_json(found: Any) -> None:
    print(json.dumps(found, default=lambda record: record.model_dump(mode="json")))
