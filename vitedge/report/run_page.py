"""`report.html`, and the page that compares runs. They have no script, and need no network."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from markupsafe import Markup
from PIL import Image

from vitedge.measure.analysis_schema import Analysis, Mistake
from vitedge.measure.results import Results, Variant
from vitedge.report import headline, summary
from vitedge.report.breakdown import breakdown
from vitedge.report.cells import Table, notes
from vitedge.report.groups import Group, describe_differences
from vitedge.report.headline import advice, advised_model
from vitedge.report.html import OF_A_RUN, data_address, render, terms_in
from vitedge.report.plot_points import Chart, charts
from vitedge.report.plots import KEY, NARROW, WIDE, error_curve_svg, inline_svg
from vitedge.report.summary import condition_rows, describe_search, front_table, variant_table
from vitedge.support.messages import InputError, first_line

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
    caption: str


@dataclass(frozen=True)
class Gallery:
    """`shown` are pictures of some of `total` mistakes."""

    title: str
    total: int
    shown: list[Mistake]


@dataclass(frozen=True)
class ClassSection:
    """One model's classes, and what it changed. `pictured` is empty if no image may be shown."""

    title: str
    name: str
    changes: Analysis | None
    pictured: Analysis
    galleries: list[Gallery]
    gate: str | None
    losers: Table | None
    unknown: Table | None
    matrix: Table | None
    matrix_title: str


def render_page(results: Results, picture: Callable[[str], str] | None = None) -> str:
    """`picture` gives the address of one of the run's. Without it, none is shown."""
    best, advised = results.picked, advised_model(results)
    compressed = [each for each in results.variants if each.role == "compressed"]
    compressed.sort(key=lambda each: each is not advised)
    breakdowns = [(each.name, found) for each in compressed if (found := breakdown(results, each))]
    shown = {each.name: each for each in (best, advised, results.variant(results.chosen))}.values()
    sections = [_class_section(results, each, with_images=bool(picture)) for each in shown]
    bars = " against the original, on the same images" * (len(results.variants) > 1)
    variants, front = variant_table(results), front_table(results)
    tables = [variants, front, *(table for _, some in breakdowns for table in some.values())]
    return render(
        "run.html",
        results=results,
        answers=headline.answers(results),
        command=headline.run_command(results),
        views=[*_error_views(best, results), *_views(charts([("", results)]), "run", bars)],
        variants=variants,
        notes=[*notes(results.variants), *describe_search(results)],
        advised=advised.name,
        advice=advice(results),
        breakdowns=breakdowns,
        front=front,
        sections=[
            each for each in sections if each.matrix or each.changes or each.pictured.token_maps
        ],
        picture=picture,
        is_linked=picture is linked,
        conditions=condition_rows(results),
        terms=terms_in([*tables, *(each.matrix for each in sections)], OF_A_RUN),
    )


def render_runs(groups: Sequence[Group]) -> str:
    most = None if len(groups) <= MAX_WITH_ALL_PLOTS else 1
    views = [
        _views(
            x.charts[:most],
            f"group-{at}",
            ", each model's own" if x.runs[1:] else " against the original",
        )
        for at, x in enumerate(groups)
    ]
    return render(
        "runs.html",
        groups=list(zip(groups, views, strict=True)),
        differences=describe_differences(groups),
        terms=terms_in([group.table for group in groups], OF_A_RUN),
    )


def _class_section(results: Results, model: Variant, with_images: bool) -> ClassSection:
    changes = model.analysis if model.role != "reference" else None
    if len(model.classes) > MAX_CLASSES and not summary.has_several_labels(model.classes):
        matrix = summary.confusions_table(model.classes, results.variant(results.reference).classes)
    else:
        matrix = summary.class_table(model.classes, MAX_CLASSES) if model.classes else None
    title = f"{'By class' if model.role == 'reference' else 'What changed'}: {model.name}"
    return ClassSection(
        title=title if model.name == results.recommended else f"{title}, which is not recommended",
        name=model.name,
        changes=changes if model.classes else None,
        pictured=changes if changes and with_images else Analysis(),
        galleries=_galleries(model) if with_images else [],
        gate=summary.describe_gate(model.gate) if model.gate else None,
        losers=summary.losers_table(model.classes),
        unknown=summary.unknown_table(model.classes) if len(model.classes) > MAX_CLASSES else None,
        matrix=matrix,
        matrix_title="Each label" if summary.has_several_labels(model.classes) else "Confusion",
    )


def _galleries(model: Variant) -> list[Gallery]:
    if not (gate := model.gate):
        return []
    kinds = (
        ("Missed defects", gate.escapes, True),
        ("Rejected good parts", gate.false_rejects, False),
    )
    return [
        Gallery(title, rate.count, shown)
        for title, rate, passed in kinds
        if (shown := [each for each in model.mistakes if each.passed == passed])
    ]


def _views(some: Sequence[Chart], key: str, bars: str) -> list[View]:
    views = []
    for chart in some:
        wide, narrow = (
            Markup(inline_svg(chart, canvas, key + chart.cost.title)) for canvas in (WIDE, NARROW)
        )
        caption = (
            f"{KEY}. Up and to the left is better, and the steps are the Pareto front. Bars are "
            f"95% intervals{bars}. Point at a model for its name and figures, which the table has "
            "too."
        )
        labels = [point.label for point in chart.labelled]
        views.append(View(chart.cost.title, wide, narrow, labels, caption))
    return views


def _error_views(model: Variant, results: Results) -> list[View]:
    gate = model.gate
    if not (gate and gate.curve and gate.escapes.total and gate.false_rejects.total):
        return []
    wide, narrow = (Markup(error_curve_svg(gate, results.budget, x)) for x in (WIDE, NARROW))
    caption = (
        f"What each threshold would give {model.name} on the scoring images. Its own is ringed, "
        "and was set on other images. Both limits hold within the shaded corner."
    )
    return [View("Pass or reject", wide, narrow, [], caption)]


def linked(name: str) -> str:
    """For a page in the run folder, which then shows no picture anywhere else."""
    return name


def embedded_from(folder: Path) -> Callable[[str], str]:
    return partial(_picture, folder)


def _picture(folder: Path, name: str) -> str:
    try:
        stored = (folder / name).read_bytes()
        Image.open(io.BytesIO(stored), formats=["JPEG"]).load()
    except OSError as error:
        raise InputError(
            f"{folder / name} is missing or damaged ({first_line(error)}). Copy the whole run "
            "folder, run its command again, or leave out --images."
        ) from error
    return data_address(stored)
