"""What a strategy gives back, and which of several outcomes wins."""

from collections.abc import Sequence
from dataclasses import dataclass

from vitedge.measure.results import Candidate
from vitedge.passes import Pass
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.accuracy.estimator import Estimate
from vitedge.recipe_search.candidate_files import BuiltFile, CandidateFiles, median_ms
from vitedge.recipe_search.context import SearchContext, StartingPoint
from vitedge.support.constraints import Constraints
from vitedge.support.progress import log
from vitedge.targets.harness import Harness

# A smaller gain in speed is worth neither a loss of accuracy nor a second model.
MIN_GAIN = 1.05


@dataclass(frozen=True)
class Forecast:
    """What is expected of a recipe."""

    recipe: Recipe
    milliseconds: float
    divergence: float | None
    estimate: Estimate | None

    def as_candidate(self, file: str) -> Candidate:
        found = Candidate(recipe=file, latency_ms=self.milliseconds, divergence=self.divergence)
        if estimate := self.estimate:
            found.drop, found.drop_bound = estimate.drop, estimate.bound
            found.agreement = estimate.agreement
        return found


@dataclass(frozen=True)
class Outcome:
    """The best bundle from one `start`. Its `front` runs from the slowest to the fastest."""

    file: BuiltFile
    milliseconds: float
    divergence: float | None = None
    front: Sequence[Forecast] = ()
    latency_samples: int = 0
    start: StartingPoint | None = None

    @property
    def forecast(self) -> Forecast:
        return Forecast(self.file.recipe, self.milliseconds, self.divergence, self.file.estimate)


def timed_outcome(search: SearchContext, files: CandidateFiles, steps: Sequence[Pass]) -> Outcome:
    """Of the starting point after just these passes."""
    built = files.build(search.start.model, search.start.steps, steps)
    [milliseconds] = median_ms([built.artifact], search.harness)
    log.info("It takes %.3g ms.", milliseconds)
    return Outcome(built, milliseconds, start=search.start)


def best_outcome(
    outcomes: Sequence[Outcome], constraints: Constraints, harness: Harness
) -> Outcome:
    """Of those within the budget, the best at what it leaves free. With none, the closest."""
    within = [each for each in outcomes if each.file.meets_budget]
    among = within or outcomes
    by_speed = constraints.max_drop is not None if within else constraints.max_latency is not None
    if len(among) > 1 and by_speed:
        times = median_ms([each.file.artifact for each in among], harness)
        among = [each for each, ms in zip(among, times, strict=True) if ms <= MIN_GAIN * min(times)]
    return min(among, key=lambda each: each.file.estimate.bound)
