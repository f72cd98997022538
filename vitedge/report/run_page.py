"""`report.html`, and the page that compares runs. Each is one file, with no script or request."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from markupsafe import Markup
from PIL import Image

from vitedge.measure.analysis_schema import Analysis
from vitedge.measure.results import Results
from vitedge.report import classes, headline
from vitedge.report.advice import advice
from vitedge.report.breakdown import breakdown
from vitedge.report.cells import notes
from vitedge.report.groups import Group
from vitedge.report.html import data_address, render
from vitedge.report.plot import KEY, NARROW, WIDE, inline_svg
from vitedge.report.points import Chart, charts
from vitedge.report.summary import condition_rows, describe_search, front_table, variant_table
from vitedge.support.errors import InputError, first_line

MAX_CLASSES = 30
# Past this many groups, each gets only its first plot, so that the page stays small.
MAX_WITH_ALL_PLOTS = 8


@dataclass(frozen=True)
class View:
    """A chart for a wide screen and a narrow one. `labels` are the key to its numbers."""

    title: str
    wide: Markup
    narrow: Markup
    labels: list[str]
    always_numbered: bool


def render_page(results: Results, folder: Path | None = None) -> str:
    """The pictures are in `folder`. Without it, no image is shown or named."""
    chosen, reference = results.variant(results.chosen), results.variant(results.reference)
    analysis, is_large = chosen.analysis or Analysis(), len(chosen.classes) > MAX_CLASSES
    compressed = [each for each in results.variants if each.role == "compressed"]
    compressed.sort(key=lambda each: each is not chosen)
    return render(
        "run.html",
        results=results,
        answers=headline.answers(results),
        command=headline.run_command(results),
        views=_views(charts([("", results)]), "run"),
        key=KEY,
        variants=variant_table(results),
        notes=[*notes(results.variants), *describe_search(results)],
        advice=advice(results),
        breakdowns=[
            (each.name, found) for each in compressed if (found := breakdown(results, each))
        ],
        front=front_table(results),
        gate=chosen.gate and classes.describe_gate(chosen.gate),
        changes=chosen.analysis,
        losers=classes.losers_table(chosen.classes),
        matrix=classes.confusions_table(chosen.classes, reference.classes)
        if is_large
        else chosen.classes and classes.class_table(chosen.classes, MAX_CLASSES),
        flips=analysis.flips if folder else [],
        token_maps=analysis.token_maps if folder else [],
        picture=partial(_picture, folder or Path()),
        conditions=condition_rows(results),
    )


def render_comparison(groups: Sequence[Group]) -> str:
    most = None if len(groups) <= MAX_WITH_ALL_PLOTS else 1
    views = [_views(group.charts[:most], f"group-{at}") for at, group in enumerate(groups)]
    return render("comparison.html", groups=list(zip(groups, views, strict=True)), key=KEY)


def _views(some: Sequence[Chart], key: str) -> list[View]:
    views = []
    for chart in some:
        wide, narrow = (
            Markup(inline_svg(chart, canvas, key + chart.cost.title)) for canvas in (WIDE, NARROW)
        )
        labels = [point.label for point in chart.points]
        views.append(View(chart.cost.title, wide, narrow, labels, WIDE.numbers(chart)))
    return views


def _picture(folder: Path, name: str) -> str:
    try:
        stored = (folder / name).read_bytes()
        Image.open(io.BytesIO(stored), formats=["JPEG"]).load()
    except OSError as error:
        raise InputError(
            f"{folder / name} is missing or damaged ({first_line(error)}). Copy the whole run "
            "folder, or give --no-images."
        ) from error
    return data_address(stored)
