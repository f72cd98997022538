"""What each command prints. The views are imported late, so that `--help` is quick."""

from __future__ import annotations

import json
import logging
from pathlib import Path

from typer import Exit

import vitedge
from vitedge.errors import printable

MISSED_BUDGET = 3


def show_results(results: vitedge.Results, out: Path) -> None:
    """A missed budget then ends the command."""
    from vitedge.progress import is_helper
    from vitedge.report.terminal import print_results

    if is_helper():
        return
    _warn(results.warnings)
    print_results(results, out)
    if results.budget.met is False:
        raise Exit(MISSED_BUDGET)


def show_evaluation(evaluation: vitedge.Evaluation, as_json: bool) -> None:
    from vitedge.report.terminal import print_evaluation

    _warn(evaluation.warnings)
    if as_json:
        print(json.dumps(evaluation.model_dump(mode="json")))
    else:
        print_evaluation(evaluation)


def show_timings(timings: list[vitedge.Timing], as_json: bool) -> None:
    from vitedge.report.terminal import print_timings

    if as_json:
        print(json.dumps([timing.model_dump(mode="json") for timing in timings]))
    else:
        print_timings(timings)


def show_inspection(found: vitedge.Inspection, out: Path | None, as_json: bool) -> None:
    from vitedge.report.terminal import print_inspection

    if as_json:
        print(json.dumps(found.model_dump(mode="json")))
    else:
        print_inspection(found, out)


def show_written(file: Path) -> None:
    print(f"Report: {printable(str(file))}")


def show_diagnosis(found: vitedge.Diagnosis, as_json: bool) -> None:
    from vitedge.report.diagnosis import print_diagnosis

    if as_json:
        print(json.dumps(found.model_dump(mode="json")))
    else:
        print_diagnosis(found)


def show_recipes(name: str | None) -> None:
    from vitedge.api.listing import recipe_text

    if name:
        print(recipe_text(name), end="")
        return
    for recipe, description in vitedge.list_recipes().items():
        print(f"{recipe:12}{description}")


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        logging.getLogger("vitedge").warning(warning)
