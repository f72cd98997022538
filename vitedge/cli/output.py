"""What each command prints. The views are imported late, so that `--help` is quick."""

from __future__ import annotations

import json
import logging
from pathlib import Path

from typer import Exit

import vitedge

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


def show_inspection(found: vitedge.Inspection, as_json: bool) -> None:
    from vitedge.report.terminal import print_table, print_text

    if as_json:
        print(json.dumps(found.model_dump(mode="json")))
        return
    height, width = found.preprocessing.size
    print_text(
        f"{found.source.name}: {found.classes} classes, {height} x {width} px, "
        f"{found.precision.upper()}, licence {found.source.licence or 'unknown'}.",
        f"{found.parameters:,} parameters and {found.gmacs:.2f} GMACs, of which the exported file "
        f"runs {found.gmacs_exported:.2f}.",
    )
    for heading, names in (("Steps taken", found.steps), ("Kept in float", found.float_layers)):
        if names:
            print_text(f"{heading}: {', '.join(names)}.")
    if found.blocks:
        print_text("")
        rows = (
            [str(index), *map(str, dict(block).values())]
            for index, block in enumerate(found.blocks)
        )
        print_table(("block", "heads", "MLP width", "tokens in", "tokens out"), rows)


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
