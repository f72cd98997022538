"""`report.html`: one file that needs no network."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from vitedge.measure.results import Results
from vitedge.report.cells import COLUMNS, describe_conditions, notes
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
        columns=COLUMNS,
        notes=notes(results.variants),
        conditions=describe_conditions(results.conditions, results.batch_size),
        plot=accuracy_against_latency(results),
    )
