"""Ending a run: its model cards, its recipe, its report and, last of all, its results."""

import platform
import shutil
from datetime import UTC, datetime
from typing import Any

from vitedge.export.artifact import open_artifact
from vitedge.measure.results import RESULTS_FILE, Results
from vitedge.pipeline.recipe import as_yaml
from vitedge.pipeline.run_folder import RECIPE_FILE, REPORT_FILE, RunFolder
from vitedge.report.model_card import MODEL_CARD_FILE, render_model_card
from vitedge.report.run_page import render_page
from vitedge.support.files import write_text
from vitedge.support.sources import package_versions


def finish_run(run: RunFolder, results: Results, recipe: dict[str, Any], command: str) -> Results:
    results.command, results.finished = command, f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    results.packages = {"Python": platform.python_version(), **package_versions()}
    for variant in results.variants:
        if variant.bundle:
            bundle = run.path / variant.bundle
            card = render_model_card(open_artifact(bundle).manifest, variant, results)
            write_text(bundle / MODEL_CARD_FILE, card)
    write_text(run.path / RECIPE_FILE, as_yaml(recipe))
    write_text(run.path / REPORT_FILE, render_page(results, run.path))
    write_text(run.path / RESULTS_FILE, results.model_dump_json(indent=1) + "\n")
    shutil.rmtree(run.workspace.scratch, ignore_errors=True)
    return results
