"""Which of several runs wins, or why that cannot be said."""

from collections.abc import Sequence
from dataclasses import dataclass

from vitedge.measure.budget import LIMITS
from vitedge.measure.recommendation import obstacle
from vitedge.measure.results import Results, Variant, typical_ms
from vitedge.measure.timing_noise import differ
from vitedge.measure.verdict import describe_ms

# Between two timings that were not made in turns, less than this may be the machine's own drift.
MIN_RATIO = 1.25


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


def describe_winner(names: Sequence[str], runs: Sequence[Results]) -> str:
    """The runs have the same device and the same scoring images."""
    entrants = [_Entrant(name, results) for name, results in zip(names, runs, strict=True)]
    if unmeasured := [e.run for e in entrants if e.model.accuracy is None or not e.milliseconds]:
        return f"No winner can be named, as {unmeasured[0]} was not both scored and timed."
    faults = {each.run: obstacle(each.model, each.results.budget) for each in entrants}
    excluded = [f"{run} is out, as its model {why}." for run, why in faults.items() if why]
    fit = sorted((e for e in entrants if not faults[e.run]), key=lambda each: each.milliseconds)
    # The best of several was chosen by the scoring images, which therefore flatter it.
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
