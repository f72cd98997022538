"""Ending a run: its model cards, its recipe, its report and, last of all, its results."""

import json
import platform
import re
import shutil
from datetime import UTC, datetime
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vitedge.deploy.artifact import Manifest, open_artifact
from vitedge.measure.recommendation import obstacle
from vitedge.measure.results import RESULTS_FILE, Results, Variant
from vitedge.pipeline.recipe import as_yaml
from vitedge.pipeline.run_folder import (
    PRIVATE_REPORT_FILE,
    RECIPE_FILE,
    REPORT_FILE,
    RunFolder,
    record_checksums,
)
from vitedge.report import shown
from vitedge.report.cells import COLUMNS, describe_conditions, filled_columns, notes
from vitedge.report.privacy import public
from vitedge.report.run_page import render_page
from vitedge.report.summary import describe_gate
from vitedge.runtime.manifest import MODEL_CARD_FILE
from vitedge.support.cache import package_versions
from vitedge.support.files import write_text
from vitedge.support.messages import printable

LABELS_SHOWN = 20


def finish_run(
    run: RunFolder, results: Results, recipe: dict[str, Any], command: str, images: bool
) -> shown.Results:
    results.command, results.finished = command, f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    results.packages = {"Python": platform.python_version(), **package_versions()}
    shared = public(results)
    for variant in shared.variants:
        if variant.bundle:
            bundle = run.path / variant.bundle
            card = render_model_card(open_artifact(bundle).manifest, variant, shared)
            write_text(bundle / MODEL_CARD_FILE, card)
    write_text(run.path / RECIPE_FILE, as_yaml(recipe))
    page = render_page(shared, run.path, is_linked=True) if images else render_page(shared)
    write_text(run.path / REPORT_FILE, page)
    if images:
        write_text(run.path / PRIVATE_REPORT_FILE, render_page(results, run.path))
    write_text(run.path / RESULTS_FILE, results.model_dump_json(indent=1) + "\n")
    record_checksums(run.path)
    shutil.rmtree(run.workspace.scratch, ignore_errors=True)
    return shown.shown(results)


def render_model_card(manifest: Manifest, variant: Variant, results: Results) -> str:
    cards = Environment(
        loader=PackageLoader("vitedge.report"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    cards.filters["code"] = _code
    return cards.get_template("model_card.md").render(
        manifest=manifest,
        variant=variant,
        results=results,
        labels=manifest.labels[:LABELS_SHOWN],
        steps=[(name, json.dumps(step[name])) for step in manifest.steps for name in step],
        figures={
            heading: COLUMNS[heading](variant)
            for heading in filled_columns([variant])
            if heading != "target"
        },
        notes=notes([variant]),
        errors=variant.gate and describe_gate(variant.gate),
        obstacle=variant.accuracy is not None and obstacle(variant, results.budget),
        is_unproved=results.decision == "unproved" and variant is results.picked,
        conditions=describe_conditions(results.conditions, results.batch_size),
    )


def _code(text: object) -> str:
    """Users' text as a code span, in which Markdown and HTML mean nothing."""
    plain = printable(str(text))
    fence = "`" * (max(map(len, re.findall("`+", plain)), default=0) + 1)
    return f"{fence} {plain} {fence}" if "`" in plain else f"`{plain}`"
