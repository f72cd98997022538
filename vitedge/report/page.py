"""`report.html`: one file that needs no network."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from vitedge.measure.results import Results
from vitedge.report.cells import (
    COLUMNS,
    describe_conditions,
    describe_engine,
    filled_columns,
    notes,
)
from vitedge.report.classes import class_table, describe_gate
from vitedge.report.plot import accuracy_against_latency
from vitedge.report.search import FRONT_CAPTION, FRONT_HEADINGS, describe_search, front_rows

MOST_CLASSES = 30


def render_page(results: Results) -> str:
    chosen = results.variant(results.chosen)
    pages = Environment(
        loader=PackageLoader("vitedge.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    return pages.get_template("page.html").render(
        results=results,
        classes=chosen.classes and class_table(chosen.classes, MOST_CLASSES),
        gate=chosen.gate and describe_gate(chosen.gate),
        best=results.variant(results.recommended),
        columns={name: COLUMNS[name] for name in filled_columns(results.variants)},
        engines=[
            describe_engine(variant.name, variant.built_engine)
            for variant in results.variants
            if variant.built_engine
        ],
        notes=[*notes(results.variants), *describe_search(results)],
        front={"headings": FRONT_HEADINGS, "rows": front_rows(results), "caption": FRONT_CAPTION},
        conditions=describe_conditions(results.conditions, results.batch_size),
        plot=accuracy_against_latency(results),
    )
