"""A search with labels: the students and the user's own weights each get their fastest form.

Small networks go first, as what they reach spares the large ones most of their trials.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vitedge.models.model import Model
from vitedge.passes import Pass
from vitedge.passes.reduce_tokens import ReduceTokens
from vitedge.passes.shrink import JUDGING_IMAGES
from vitedge.pipeline.recipe import Recipe, from_record
from vitedge.recipe_search.accuracy.criterion import AccuracyCriterion, criterion_for
from vitedge.recipe_search.candidate_files import CandidateFiles
from vitedge.recipe_search.context import MIN_IMAGES_PER_CLASS, SearchSetup, StartingPoint
from vitedge.recipe_search.outcome import Outcome, best_outcome, timed_outcome
from vitedge.recipe_search.strategies import sweep
from vitedge.recipe_search.strategies.front import run_search
from vitedge.recipe_search.strategies.sizes import search_sizes
from vitedge.recipe_search.students import POSSIBLE_GAIN, Backbone, is_hopeless
from vitedge.support.cache import cached
from vitedge.support.progress import log

# What pruning may gain on a ViT after its sweep, which no other family has ahead of it.
PRUNING_GAIN = 1.5


@dataclass(frozen=True)
class _Swept:
    """`steps` made `model` from the original, and `cuts` would bring it to `milliseconds`."""

    model: Model
    steps: list[Pass]
    cuts: Sequence[Pass]
    milliseconds: float


def labelled_criterion(setup: SearchSetup) -> AccuracyCriterion:
    model = setup.model
    count = max(2 * setup.counts(model).judging, MIN_IMAGES_PER_CLASS * len(model.card.labels))
    return criterion_for(model, setup.pipeline.task, min(count, JUDGING_IMAGES), setup.harness)


def search_with_labels(
    setup: SearchSetup, criterion: AccuracyCriterion, students: Sequence[Backbone]
) -> Outcome:
    search = _BackboneSearch(setup, criterion)
    for student in sorted(students, key=lambda each: each.has_tokens):
        search.try_student(student)
    return search.finish()


def taught(student: Backbone, setup: SearchSetup, own: StartingPoint) -> StartingPoint:
    """The student in the place of the original. Teaching it again is quick, as that is cached."""
    step = student.step.model_copy(update={"unlabelled": setup.counts(setup.model).unlabelled})
    # The pass swaps the network, and leaves the teacher's as it is.
    model = copy.copy(setup.model)
    steps = list(setup.pipeline.apply(model, Recipe("student", (step,))).passes)
    return replace(own, model=model, steps=steps)


@dataclass
class _BackboneSearch:
    """Only the fastest ViT is searched in full. Other families are `built` as they come."""

    setup: SearchSetup
    criterion: AccuracyCriterion
    built: list[Outcome] = field(default_factory=list)
    fastest_vit: _Swept | None = None

    def try_student(self, student: Backbone) -> None:
        setup, name = self.setup, student.step.model
        log.info("Trying the student %s.", name)
        # Under a latency budget, a network that loses much may still be the best that fits.
        must_hold = setup.constraints.max_drop is not None or student.has_tokens
        if must_hold and is_hopeless(student.step, setup.model, self.criterion, setup.harness):
            log.info("%s is too far from the budget.", name)
            return
        start = taught(student, setup, self._start(setup.model, []))
        model, steps = start.model, start.steps
        found = self.criterion.of_trial(model)
        log.info("%s loses about %.2f points (at most %.2f).", name, found.drop, found.bound)
        if must_hold and found.bound > self.criterion.allowed + POSSIBLE_GAIN:
            return
        if not model.network.has_tokens:
            self._build(model, steps)
        elif swept := self._sweep(model, steps, self._to_beat_ms, found.bound):
            self.fastest_vit = swept

    def finish(self) -> Outcome:
        """Try the user's own weights, unless time is up and a student will do."""
        setup, own = self.setup, self.setup.model
        if self._to_beat_ms < math.inf and setup.time_budget.left < 0:
            log.info("There is no time left to try the model's own weights beside the student.")
        elif own.network.has_tokens:
            self.fastest_vit = self._sweep(own, [], self._to_beat_ms) or self.fastest_vit
        else:
            self._build(own, [])
        if self.fastest_vit:
            self.built.append(self._search(self.fastest_vit))
        best = best_outcome(self.built, setup.constraints, setup.harness)
        is_student = best.file.artifact.manifest.source != own.card.source
        if is_student and not best.file.meets_budget and setup.constraints.max_drop is not None:
            log.info("No student holds the budget, so the model's own weights are searched.")
            return _BackboneSearch(setup, self.criterion).finish()
        return best

    @property
    def _built_ms(self) -> float:
        """Under a latency budget it is accuracy that wins, so a fast bundle rules nothing out."""
        if self.setup.constraints.max_drop is None:
            return math.inf
        within = (each.milliseconds for each in self.built if each.file.meets_budget)
        return min(within, default=math.inf)

    @property
    def _to_beat_ms(self) -> float:
        """For a ViT after its sweep."""
        vit = self.fastest_vit
        return min(PRUNING_GAIN * self._built_ms, vit.milliseconds if vit else math.inf)

    @property
    def _fastest_recipe(self) -> list[dict[str, Any]]:
        vit = self.fastest_vit
        return [step.record() for step in (*vit.steps, *vit.cuts)] if vit else []

    def _start(self, model: Model, steps: list[Pass]) -> StartingPoint:
        return StartingPoint(model, steps, self.criterion, len(self.setup.pipeline.images))

    def _build(self, model: Model, steps: list[Pass]) -> None:
        search = self.setup.context(self._start(model, steps))
        self.built.append(search_sizes(search, self._built_ms))

    def _sweep(
        self, model: Model, steps: list[Pass], max_ms: float, uncut_bound: float = -math.inf
    ) -> _Swept | None:
        """A new head lets far more go, so the least resolution and depth are found first."""
        setup, criterion, target = self.setup, self.criterion, self.setup.harness.target
        latency = sweep.fit_latency_model(model, setup.harness)

        def run() -> dict[str, Any]:
            context = setup.pipeline.context(model, Recipe("start"))
            cuts, *_ = sweep.sweep_resolution_and_depth(model, criterion, context, latency, max_ms)
            return Recipe("start", tuple(cuts)).record()

        # A time differs from run to run, so the rivals that set `max_ms` stand for it.
        rivals = [each.file.artifact.sha256 for each in self.built], self._fastest_recipe
        made = [step.record() for step in steps], len(criterion.images), rivals
        inputs = setup.key, made, setup.constraints, setup.harness.conditions.key(), target.key()
        cuts = from_record(cached("start", inputs, dict[str, Any], run)).passes
        shape = sweep.shape_after(model.vit.structure, cuts)
        milliseconds = sweep.predicted_ms(shape, latency, target)
        is_accepted = list(cuts) != sweep.UNCUT or uncut_bound <= criterion.allowed
        is_better = is_accepted and milliseconds < max_ms
        return _Swept(model, steps, cuts, milliseconds) if is_better else None

    def _search(self, swept: _Swept) -> Outcome:
        """It chooses the tokens again, together with the heads and units."""
        pipeline, model = self.setup.pipeline, copy.deepcopy(swept.model)
        schedules = [step for step in swept.cuts if isinstance(step, ReduceTokens)]
        recipe = Recipe("start", tuple(step for step in swept.cuts if step not in schedules))
        steps = [*swept.steps, *pipeline.apply(model, recipe).passes]
        tokens = schedules[0].counts(model.vit.structure) if schedules else []
        found = run_search(self.setup.context(replace(self._start(model, steps), tokens=tokens)))
        if found.file.meets_budget or not swept.steps or self.setup.constraints.max_drop is None:
            return found
        # Rounding may be what costs too much, and the sweep accepted this form without it.
        log.info("The student is built again in float, with only the cuts of its sweep.")
        search = self.setup.context(self._start(swept.model, swept.steps))
        return replace(timed_outcome(search, CandidateFiles(search), swept.cuts), front=found.front)
