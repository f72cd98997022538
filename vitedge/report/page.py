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
from vitedge.report.plot import accuracy_against_latency


def render_page(results: Results) -> str:
    pages = Environment(
        loader=PackageLoader("vitedge.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    return pages.get_template("page.html").render(
        results=results,
        columns={name: COLUMNS[name] for name in filled_columns(results.variants)},
        engines=[
            describe_engine(variant.name, variant.built_engine)
            for variant in results.variants
            if variant.built_engine
        ],
        notes=notes(results.variants),
        conditions=describe_conditions(results.conditions, results.batch_size),
        plot=accuracy_against_latency(results),
    )
