"""Sorting runs into groups whose figures may be set side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vitedge.measure.results import Results
from vitedge.report.cells import COLUMNS, describe_board, describe_threads, filled_columns, notes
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
        facts = [where.processor, f"at {where.host}"] if where.host else [where.processor]
        facts += [describe_board(where.board, None).rstrip(".")] if where.board else []
        facts += [describe_threads(where.threads), f"batch {results.batch_size}"]
        scored = data and f"{data.scoring_images:,} images, digest {data.digest or 'unknown'}"
        return f"{', '.join(facts)}; {scored or 'no images'}"

    @cached_property
    def charts(self) -> list[Chart]:
        prefixes = [f"{name}: " if len(self.runs) > 1 else "" for name in self.names]
        return charts(list(zip(prefixes, (run.results for run in self.runs), strict=True)))

    @property
    def table(self) -> Table:
        shown = filled_columns([each for run in self.runs for each in run.results.variants])
        rows = [
            [name, variant.name, *(COLUMNS[column](variant) for column in shown)]
            for name, run in zip(self.names, self.runs, strict=True)
            for variant in run.results.variants
        ]
        caption = ACROSS_RUNS if len(self.runs) > 1 else ""
        return Table(["run", "model", *shown], rows, caption, text_columns=2)

    @property
    def notes(self) -> list[str]:
        lines = (note for run in self.runs for note in notes(run.results.variants))
        return list(dict.fromkeys(lines))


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
    images = results.data and (results.data.digest or run.name)
    return content_key(where, results.batch_size, images)
