"""What several commands print. The views are imported late, so that `--help` is quick."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

from typer import Exit

import vitedge

MISSED_BUDGET = 3


def show_results(results: vitedge.Results, out: Path) -> None:
    """A missed budget then ends the command."""
    from vitedge.report.terminal import print_results
    from vitedge.support.progress import is_worker

    if is_worker():
        return
    warn(results.warnings)
    print_results(results, out)
    if results.budget.met is False:
        raise Exit(MISSED_BUDGET)


def print_json(found: Any) -> None:
    print(json.dumps(found, default=lambda record: record.model_dump(mode="json")))


def warn(warnings: list[str]) -> None:
    for warning in warnings:
        logging.getLogger("vitedge").warning(warning)
