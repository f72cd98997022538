"""What `compress` and `search` set their own models beside: the original, and the baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from vitedge.api.shared.problem import Problem
from vitedge.measure.variants import Entry
from vitedge.models.model import Model
from vitedge.pipeline.baselines import (
    Baseline,
    BaselineTraining,
    ForeignBaseline,
    build_baseline,
    load_baselines,
)
from vitedge.pipeline.build import Pipeline
from vitedge.pipeline.recipe import Recipe
from vitedge.pipeline.run_folder import RunFolder
from vitedge.recipe_search.accuracy.criterion import criterion_for
from vitedge.recipe_search.strategies.sweep import sweep_sizes
from vitedge.targets.harness import Harness

REFERENCE = "original"


@dataclass(frozen=True)
class Rivals:
    """None of the models has seen an image that scores in `problem`."""

    source: Model
    baselines: list[Baseline | ForeignBaseline]
    problem: Problem
    harness: Harness

    @classmethod
    def load(
        cls,
        specs: Sequence[str],
        source: Model,
        problem: Problem,
        harness: Harness,
        taken: Sequence[str],
    ) -> Self:
        """No baseline gets one of the names that are `taken`."""
        names, metric = [REFERENCE, *taken], problem.metric
        baselines = load_baselines(specs, source, problem.split, names, harness.target, metric)
        cards = [each.model.card for each in baselines if not each.why_unscored]
        return cls(source, baselines, problem.apart_from(cards), harness)

    def key(self) -> object:
        return self.source.identity(), [(each.name, each.identity()) for each in self.baselines]

    def build(self, pipeline: Pipeline, run: RunFolder, judging_images: int) -> list[Entry]:
        """The original comes first. It must still be as it was given.

        If a search has `judging_images`, they also choose the sizes that each baseline is tried at.
        """
        training = None
        if any(baseline.learns for baseline in self.baselines):
            sweep = None
            if judging_images:
                criterion = criterion_for(self.source, pipeline.task, judging_images, self.harness)
                sweep = partial(sweep_sizes, estimator=criterion, allowed=criterion.allowed)
            training = BaselineTraining.like(self.source, sweep)
        original = pipeline.build(self.source, Recipe(REFERENCE), run.variant(REFERENCE))
        entries = [Entry(REFERENCE, "reference", original, run.relative(original.folder))]
        while self.baselines:  # each is dropped, so that its weights are freed
            entries += build_baseline(self.baselines.pop(0), pipeline, run, training)
        return entries
