"""What a search found, for the terminal and the page."""

from vitedge.measure.results import Results
from vitedge.report.cells import figure, milliseconds
from vitedge.report.tables import Table

FRONT_HEADINGS = "recipe", "ms", "divergence", "drop", "at most", "agrees %"
FRONT_CAPTION = (
    "The front, before any distillation. These are estimates: latency from the probes, and loss "
    "from images that do not score. Give one to compress as --recipe to measure it."
)


def front_table(results: Results) -> Table | None:
    rows = [
        [
            each.recipe,
            milliseconds(each.latency_ms),
            f"{each.divergence:.4f}",
            figure(each.drop, "{:.2f}"),
            figure(each.drop_bound, "{:.2f}"),
            figure(each.agreement, "{:.1f}"),
        ]
        for each in (results.search.front if results.search else [])
    ]
    return Table(FRONT_HEADINGS, rows, FRONT_CAPTION) if rows else None


def describe_search(results: Results) -> list[str]:
    if not (search := results.search):
        return []
    winner = search.winner
    return [
        f"The search took {search.seconds / 60:.1f} minutes. It expected "
        f"{milliseconds(winner.latency_ms)} ms and, from {search.judging_images} images that do "
        f"not score, a loss of {winner.drop:.2f} points (at most {winner.drop_bound:.2f})."
    ]
