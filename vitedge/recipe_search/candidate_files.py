"""Making a candidate's bundle, and judging the file itself."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from torch import Tensor

from vitedge.export.artifact import Artifact, open_artifact
from vitedge.models.model import Model
from vitedge.passes import Pass
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.accuracy.estimator import Estimate
from vitedge.recipe_search.context import SearchContext
from vitedge.runtime.manifest import BUNDLE_FOLDER
from vitedge.support.defaults import TIMED_RUNS
from vitedge.support.progress import log
from vitedge.targets.harness import Harness

SHARE_OF_LATENCY = 0.98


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
        return model, list(self._search.pipeline.apply(model, recipe).passes)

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
        judging = (image.digest for image in estimator.images)
        model.card.fitted_on = sorted({*model.card.fitted_on, *judging})
        folder = Path(mkdtemp(dir=search.scratch), BUNDLE_FOLDER)
        recipe = replace(self.empty_recipe, passes=(*earlier, *done))
        search.pipeline.export(model, recipe, folder)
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
