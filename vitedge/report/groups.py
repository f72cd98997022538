"""Sorting runs into groups whose figures may be set side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vitedge.measure.results import Results
from vitedge.report.cells import COLUMNS, describe_board, describe_threads, filled_columns, notes
from vitedge.report.plots.points import Chart, charts
from vitedge.report.privacy import public
from vitedge.report.tables import Table
from vitedge.report.winner import describe_winner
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
    def winner(self) -> str | None:
        results = [run.results for run in self.runs]
        return describe_winner(self.names, results) if len(results) > 1 else None

    @property
    def notes(self) -> list[str]:
        lines = (note for run in self.runs for note in notes(run.results.variants))
        return list(dict.fromkeys(lines))


def as_sent_on(runs: Sequence[Run]) -> list[Run]:
    """Each goes by the name of its folder alone, and a number if another has that too."""
    short = [run.folder.resolve().name for run in runs]
    return [
        Run(f"{name} {at + 1}" if short.count(name) > 1 else name, run.folder, public(run.results))
        for at, (name, run) in enumerate(zip(short, runs, strict=True))
    ]


def grouped(runs: Sequence[Run]) -> list[Group]:
    """Engines may differ within a group, as choosing one is a reason to compare."""
    short = [run.folder.resolve().name for run in runs]
    groups: dict[str, Group] = {}
    for run, name in zip(runs, short, strict=True):
        group = groups.setdefault(content_key(_facts(run)), Group([], []))
        group.runs.append(run)
        group.names.append(name if name and short.count(name) == 1 else run.name)
    return list(groups.values())


def describe_differences(groups: Sequence[Group]) -> str | None:
    """Why no winner can be named between groups."""
    facts = [_facts(group.runs[0]) for group in groups]
    differing = [name for name in facts[0] if any(each[name] != facts[0][name] for each in facts)]
    if not differing:
        return None
    return (
        f"No run can be called the best of all, as they differ in {' and '.join(differing)}. They "
        f"stand in {len(groups)} groups, and figures compare only within a group."
    )


def _facts(run: Run) -> dict[str, object]:
    results, where = run.results, run.results.conditions
    machine = where.model_dump(include={"device", "features", "system", "host", "capability"})
    return {
        "their device": machine,
        "the board's settings": where.board and where.board.model_dump(),
        "their threads": where.threads,
        "their batch size": results.batch_size,
        "their metric": results.metric,
        # Without a digest, nothing shows that its images are those of another run.
        "their scoring images": results.data and (results.data.digest or run.name),
    }
