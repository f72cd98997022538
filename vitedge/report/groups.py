"""Sorting runs into groups whose figures may be set side by side, and which of them wins."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vitedge.measure.recommendation import LIMITS, obstacle
from vitedge.measure.results import Results, Variant, typical_ms
from vitedge.measure.timing import differ
from vitedge.measure.verdict import describe_ms
from vitedge.report.cells import (
    COLUMNS,
    Table,
    describe_board,
    describe_threads,
    filled_columns,
    notes,
)
from vitedge.report.plot_points import Chart, charts
from vitedge.report.privacy import public
from vitedge.runtime.manifest import content_key

# Between two timings that were not made in turns, less than this may be the machine's own drift.
MIN_RATIO = 1.25
ACROSS_RUNS = (
    "Each run was timed by itself, so a machine's slow spell may favour one. Speed and drop are "
    "against each run's own original."
)


@dataclass(frozen=True)
class _Entrant:
    """A run stands for the model in its `bundle/`."""

    run: str
    results: Results

    @property
    def model(self) -> Variant:
        return self.results.variant(self.results.chosen)

    @property
    def milliseconds(self) -> float:
        return typical_ms(self.model) or 0

    @property
    def accuracy(self) -> float:
        return self.model.accuracy or 0

    @property
    def goal(self) -> tuple[object, ...]:
        """Runs with the same one promise the same accuracy."""
        original = self.results.variant(self.results.reference)
        return original.accuracy, *(getattr(self.results.budget, limit) for limit in LIMITS)

    @property
    def original_and_engine(self) -> tuple[str, str]:
        return self.results.variant(self.results.reference).sha256, self.results.conditions.engine

    def __str__(self) -> str:
        figures = f"{self.accuracy:.2f}% in {describe_ms(self.milliseconds)} ms"
        return f"{self.run}, with {self.model.name} at {figures}"


def _describe_winner(entrants: list[_Entrant]) -> str:
    """The runs have the same device and the same test images."""
    if unmeasured := [e.run for e in entrants if e.model.accuracy is None or not e.milliseconds]:
        return f"No winner can be named, as {unmeasured[0]} was not both scored and timed."
    faults = {each.run: obstacle(each.model, each.results.budget) for each in entrants}
    excluded = [f"{run} is out, as its model {why}." for run, why in faults.items() if why]
    fit = sorted((e for e in entrants if not faults[e.run]), key=lambda each: each.milliseconds)
    # The best of several was chosen by the test images, which therefore flatter it.
    doubts = ["Confirm that on new images before you ship it."] * (len(fit) > 1)
    return " ".join([_among(fit) if fit else "No run wins.", *doubts, *excluded])


def _among(entrants: list[_Entrant]) -> str:
    """The fastest comes first."""
    fastest, *others = entrants
    if not others:
        return f"The winner is {fastest}."
    if not (rivals := [each for each in others if each.model.sha256 != fastest.model.sha256]):
        return f"The runs tie, as all hold the same file: {fastest}."
    has_one_budget = len({each.goal for each in entrants}) == 1
    most_accurate = max(entrants, key=lambda each: each.accuracy)
    if has_one_budget and fastest.results.budget.max_drop is not None:
        reason = "the fastest within the budget"
    elif most_accurate.accuracy <= fastest.accuracy:
        reason = "the fastest, and no other scores higher"
    else:
        return (
            f"No run wins on both counts. The fastest is {fastest}. The most accurate is "
            f"{most_accurate}. To settle it, give all the same model and the same --max-drop."
        )
    if close := [each for each in rivals if not _is_clearly_faster(fastest, each)]:
        return (
            f"It is too close to call between {fastest}, and {close[0]}. They were timed apart, so "
            "time their bundles together with `vitedge benchmark`."
        )
    return f"The winner is {fastest}. It is {reason}."


def _is_clearly_faster(one: _Entrant, other: _Entrant) -> bool:
    """A speed-up over the same original is free of drift, as each was timed in turns with it."""
    ours, theirs = one.model.speedup_ci, other.model.speedup_ci
    if one.original_and_engine == other.original_and_engine and ours and theirs:
        return differ(ours, theirs) and ours > theirs
    return other.milliseconds > MIN_RATIO * one.milliseconds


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
        entrants = [*map(_Entrant, self.names, (run.results for run in self.runs))]
        return _describe_winner(entrants) if len(entrants) > 1 else None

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
        "their test images": results.data and (results.data.digest or run.name),
    }
