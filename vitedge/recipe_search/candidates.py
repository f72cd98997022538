"""Making a candidate's bundle, judging the file itself, and which of several wins."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from torch import Tensor

from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.deploy.harness import Harness
from vitedge.measure.results import Candidate
from vitedge.models.model import Model
from vitedge.passes.base import Pass
from vitedge.pipeline.build import apply_recipe, export_bundle
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.context import SearchContext, StartingPoint
from vitedge.recipe_search.estimator import Estimate
from vitedge.runtime.manifest import BUNDLE_FOLDER
from vitedge.support.constraints import Constraints
from vitedge.support.defaults import TIMED_RUNS
from vitedge.support.messages import log

SHARE_OF_LATENCY = 0.98
# A smaller gain in speed is worth neither a loss of accuracy nor a second model.
MIN_GAIN = 1.05


@dataclass(frozen=True)
class BuiltFile:
    artifact: Artifact
    recipe: Recipe
    model: Model
    answers: Tensor
    estimate: Estimate
    meets_budget: bool


class CandidateFiles:
    """It makes bundles among the scratch files, and holds each to the budget."""

    def __init__(self, search: SearchContext) -> None:
        self._search = search
        self.empty_recipe = search.recipe(pruning_images=2 * search.counts.calibration)
        search.scratch.mkdir(parents=True, exist_ok=True)

    def applied(self, model: Model, steps: Sequence[Pass]) -> tuple[Model, list[Pass]]:
        """On a copy."""
        model, recipe = copy.deepcopy(model), replace(self.empty_recipe, passes=tuple(steps))
        return model, list(apply_recipe(self._search.problem, model, recipe).passes)

    def build(self, model: Model, earlier: Sequence[Pass], steps: Sequence[Pass]) -> BuiltFile:
        """`earlier` made `model` from the original."""
        built = self.build_stage(model, earlier, steps)
        estimate, meets_budget = built.estimate, self._meets_budget(built.estimate, built.artifact)
        log.info(
            "As built, it loses about %.2f points (at most %.2f), and is %s the budget.",
            *(estimate.drop, estimate.bound, "within" if meets_budget else "not safely within"),
        )
        return replace(built, meets_budget=meets_budget)

    def build_stage(
        self, model: Model, earlier: Sequence[Pass], steps: Sequence[Pass]
    ) -> BuiltFile:
        """A part of a cascade, which is not held to the budget by itself."""
        search, estimator = self._search, self._search.start.estimator
        model, done = self.applied(model, steps)
        model.card.note_fitted(image.digest for image in estimator.images)
        folder = Path(mkdtemp(dir=search.scratch), BUNDLE_FOLDER)
        recipe = replace(self.empty_recipe, passes=(*earlier, *done))
        export_bundle(search.problem, model, recipe, folder)
        artifact = open_artifact(folder)
        answers = estimator.file_answers(model, artifact)
        return BuiltFile(artifact, recipe, model, answers, estimator.estimate(answers), False)

    def _meets_budget(self, estimate: Estimate, artifact: Artifact) -> bool:
        constraints = self._search.constraints
        if constraints.max_drop is not None:
            return estimate.bound <= constraints.max_drop
        assert constraints.max_latency is not None
        [measured] = median_ms([artifact], self._search.harness)
        return measured <= SHARE_OF_LATENCY * constraints.max_latency


def median_ms(artifacts: Sequence[Artifact], harness: Harness) -> list[float]:
    """Timed in turns."""
    return harness.median_ms([harness.place("a candidate", each) for each in artifacts], TIMED_RUNS)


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
