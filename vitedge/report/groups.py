"""Sorting runs into groups whose figures may be set side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vitedge.measure.results import Results
from vitedge.report.cells import COLUMNS, describe_board, filled_columns, notes
from vitedge.report.points import Chart, charts
from vitedge.report.tables import Table
from vitedge.runtime.hashing import content_key

ACROSS_RUNS = (
    "Each run was timed by itself, so a machine's slow spell may favour one. Speed and drop are "
    "against each run's own original."
)


@dataclass(frozen=True)
class Run:
    """`name` is the path as the user gave it."""

    name: str
    folder: Path
    results: Results


@dataclass(frozen=True)
class Group:
    """`names` are short ones for the runs."""

    runs: list[Run]
    names: list[str]

    @property
    def label(self) -> str:
        results = self.runs[0].results
        where, data = results.conditions, results.data
        facts = [where.device + f" ({', '.join(where.features)})" * bool(where.features)]
        facts += [f"at {where.host}"] * bool(where.host)
        facts += [describe_board(where.board, None).rstrip(".")] if where.board else []
        facts += [
            f"{where.threads} thread{'s' * (where.threads > 1)}",
            f"batch {results.batch_size}",
        ]
        scored = (
            f"{data.scoring_images:,} images, digest {data.digest or 'unknown'}" if data else ""
        )
        return f"{', '.join(facts)}; {scored or 'no images'}"

    @cached_property
    def charts(self) -> list[Chart]:
        prefixes = [f"{name}: " * (len(self.runs) > 1) for name in self.names]
        return charts(list(zip(prefixes, (run.results for run in self.runs), strict=True)))

    @property
    def table(self) -> Table:
        shown = filled_columns([each for run in self.runs for each in run.results.variants])
        rows = [
            [name, variant.name, *(COLUMNS[column](variant) for column in shown)]
            for name, run in zip(self.names, self.runs, strict=True)
            for variant in run.results.variants
        ]
        caption = ACROSS_RUNS * (len(self.runs) > 1)
        return Table(["run", "model", *shown], rows, caption, text_columns=2)

    @property
    def notes(self) -> list[str]:
        return list(
            dict.fromkeys(note for run in self.runs for note in notes(run.results.variants))
        )


def grouped(runs: Sequence[Run]) -> list[Group]:
    """Engines may differ within a group, as choosing one is a reason to compare."""
    short = [run.folder.resolve().name for run in runs]
    groups: dict[str, Group] = {}
    for run, name in zip(runs, short, strict=True):
        group = groups.setdefault(_key(run), Group([], []))
        group.runs.append(run)
        group.names.append(name if name and short.count(name) == 1 else run.name)
    return list(groups.values())


def _key(run: Run) -> str:
    results = run.results
    where = results.conditions.model_dump(exclude={"target", "engine", "tensorrt", "temperature_c"})
    # Without a digest, nothing shows that its images are those of another run.
    return content_key(
        where, results.batch_size, results.data and (results.data.digest or run.name)
    )
