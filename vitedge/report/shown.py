"""`Results` as the API gives them: brief when printed, and a table and a plot in a notebook."""

from dataclasses import replace
from pathlib import Path

from vitedge.measure import results as stored
from vitedge.report.cells import notes
from vitedge.report.html import data_address, render
from vitedge.report.plot_points import charts
from vitedge.report.plots import WIDE, inline_svg
from vitedge.report.terminal import brief_table, describe_results


class Results(stored.Results):
    """All that a run measured, as `results.json` holds it."""

    def __str__(self) -> str:
        return describe_results(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        """The plot is a picture of its own, as notebooks strip inline SVG from saved outputs."""
        marked = [each.name for each in self.variants].index(self.picked.name)
        table = replace(brief_table(self.variants), marked=marked)
        svgs = (inline_svg(chart, WIDE, "shown").encode() for chart in charts([("", self)])[:1])
        plots = [data_address(svg, "svg+xml") for svg in svgs]
        return render(
            "notebook.html", results=self, table=table, notes=notes(self.variants), plots=plots
        )


def shown(results: stored.Results) -> Results:
    return Results(**dict(results))


def load_results(run: str | Path) -> Results:
    """Read a run folder, or its `results.json`."""
    return shown(stored.load_results(run))
