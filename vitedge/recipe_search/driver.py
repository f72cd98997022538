"""A search from end to end: planning its time, running it, and recording what it found.

The students and the user's own weights each get their fastest form, and the best one wins. Small
networks go first, as what they reach spares the large ones most of their trials.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vitedge.measure.results import Candidate, SearchRecord
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.passes.base import Pass
from vitedge.passes.cut import ReduceTokens, Resize
from vitedge.passes.quantize import Quantize
from vitedge.passes.teach import JUDGING_IMAGES
from vitedge.pipeline.build import apply_recipe, context_for
from vitedge.pipeline.recipe import Recipe, as_yaml, from_record
from vitedge.pipeline.run_folder import FRONT_FOLDER, RECIPE_FILE
from vitedge.recipe_search import sweep
from vitedge.recipe_search.cascade import search_cascade
from vitedge.recipe_search.context import (
    MAX_FITTING_IMAGES,
    MIN_IMAGES_PER_CLASS,
    CandidateFiles,
    Forecast,
    Outcome,
    SearchSetup,
    StartingPoint,
    best_outcome,
    can_refit,
    timed_outcome,
    without_refits,
)
from vitedge.recipe_search.estimator import (
    MARGIN,
    POSSIBLE_GAIN,
    AccuracyCriterion,
    AccuracyEstimator,
    criterion_for,
)
from vitedge.recipe_search.forms import forms_of, search_sizes
from vitedge.recipe_search.front import run_search
from vitedge.recipe_search.students import Backbone, StudentPool
from vitedge.support.cache import cached
from vitedge.support.constraints import Constraints
from vitedge.support.files import discard, write_text
from vitedge.support.messages import InputError, log

# What pruning may gain on a ViT after its sweep, which no other family has ahead of it.
PRUNING_GAIN = 1.5
# Of the budget, what a sweep leaves for rounding.
ROUNDING_SHARE = 0.2
# A search of the front takes at least as long as so many builds.
FRONT_COST = 2
# The points past the budget that distillation might win back.
DISTILLING_GAIN = 5.0
RANKING_SCALE = 8 / 14
# Images times points. A loss of 1 point changes about 3 answers in 100, so that it takes this many
# images for the 95% interval to be no wider than the loss.
TO_SCORE = 1200
# With fewer, the margin takes over half of the budget.
TO_JUDGE = 300
# A first guess at the winner's time, and the cost of timing all, in passes of the original.
SCORING_COST, TIMING_COST = 0.4, 260
# What follows the search runs one image at a time, which is slower than the speed of a batch.
ONE_AT_A_TIME = 1.3
# Of the time to search in.
CASCADE_SHARE = 0.25
# As many as pruning reads.
FITTING_BESIDE_STUDENTS = 192
# A candidate with a head of its own changes many answers, so its score is as noisy as its estimate.
# This covers both, for about as many scoring images as judging ones.
LABELLED_MARGIN = math.sqrt(2) * MARGIN


@dataclass(frozen=True)
class _Swept:
    """`cuts` would bring a ViT to `milliseconds`. With no `student`, it is the original.

    `floor` is its bound with no cuts, where that was estimated.
    """

    student: Backbone | None
    cuts: Sequence[Pass]
    milliseconds: float
    floor: float = 0


def search_backbones(pool: StudentPool) -> Outcome:
    search = _BackboneSearch(pool)
    if pool.students and not _fits_whole(pool):
        search.try_students()
    return search.finish()


def _fits_whole(pool: StudentPool) -> bool:
    """Whether the original meets a latency budget with no cuts, and so needs no student."""
    limit = pool.setup.constraints.max_latency
    return limit is not None and next(forms_of(pool.own, pool.setup)).milliseconds <= limit


@dataclass
class _BackboneSearch:
    """Only the fastest ViT is searched in full. Other families are `built` as they come.

    `excess` has each student's points past the budget in its screening.
    """

    pool: StudentPool
    built: list[Outcome] = field(default_factory=list)
    fastest_vit: _Swept | None = None
    excess: dict[str, float] = field(default_factory=dict)

    def try_students(self) -> None:
        hopeful = [each for each in self.pool.students if self._passes_screening(each)]
        vits = [each for each in hopeful if each.is_vit]
        if len(vits) > 1 and self._estimator.last_steps:
            vits.sort(key=self._excess_when_small)
        order = [*(each for each in hopeful if not each.is_vit), *vits]
        least_work = min([each.gmacs for each in order if self._try(each)], default=math.inf)
        missed = [each for each in self.pool.students if each.gmacs < least_work]
        nearest = min(missed, key=lambda each: self.excess[each.step.model], default=None)
        is_near = nearest and self.excess[nearest.step.model] <= DISTILLING_GAIN
        if nearest and is_near and (distilled := self.pool.distilled(nearest)):
            self._try(distilled)

    def finish(self) -> Outcome:
        """Try the user's own weights, unless time is up and a student will do."""
        setup, own = self._setup, self.pool.own
        if self.fastest_vit:
            self._build_vit(self.fastest_vit)
        has_answer = any(each.file.meets_budget for each in self.built)
        if has_answer and setup.time_budget.left < 0:
            log.info("There is no time left to try the model's own weights beside the student.")
        elif not isinstance(own.model.network, ViT):
            self.built.append(search_sizes(setup.context(own), self._built_ms))
        else:
            if self._built_ms == math.inf:  # no student's speed rules them out
                self.fastest_vit = None
            if swept := self._sweep(None):
                self._build_vit(swept)
        return best_outcome(self.built, setup.constraints, setup.harness)

    @property
    def _setup(self) -> SearchSetup:
        return self.pool.setup

    @property
    def _estimator(self) -> AccuracyEstimator:
        return self.pool.own.estimator

    @property
    def _built_ms(self) -> float:
        """Under a latency budget it is accuracy that wins, so a fast bundle rules nothing out."""
        if self._setup.constraints.max_drop is None:
            return math.inf
        within = (each.milliseconds for each in self.built if each.file.meets_budget)
        return min(within, default=math.inf)

    def _must_hold(self, student: Backbone) -> bool:
        """Under a latency budget, a network that loses much may still be the best that fits."""
        return self._setup.constraints.max_drop is not None or student.is_vit

    def _passes_screening(self, student: Backbone) -> bool:
        few, pool = self._estimator.screening, self.pool
        refits = bool(few.last_steps)
        model = student.step.replacement(pool.own.model) if refits else pool.taught(student).model
        answers, name = few.answers(model), student.step.model
        self.excess[name] = few.excess(answers, 0)
        is_out = self._must_hold(student) and few.is_hopeless(answers)
        log.info(
            "On %d images, the student %s loses about %.1f points%s.",
            *(len(few.images), name, self.excess[name] + few.allowed),
            ", which is too far from the budget" * is_out,
        )
        return not is_out

    def _excess_when_small(self, student: Backbone) -> float:
        """The ViT that bears cuts best goes first, and so spares the others most of their sweep."""
        few, model = self._estimator.screening, student.step.replacement(self.pool.own.model)
        model.resize(Resize(scale=RANKING_SCALE).image_size(model.network.structure))
        return few.excess(few.answers(model), 0)

    def _try(self, student: Backbone) -> bool:
        """Whether it holds the budget, in a form that may still win."""
        if student.is_vit and self.fastest_vit and self._setup.time_budget.left < 0:
            log.info("There is no time left to try the student %s.", student.step.model)
            return False
        log.info("Trying the student %s.", student.step.model)
        if student.is_vit:
            swept = self._sweep(student)
            self.fastest_vit = swept or self.fastest_vit
            return swept is not None
        start, estimator = self.pool.taught(student), self._estimator
        found = estimator.of_trial(start.model)
        log.info("It loses about %.2f points (at most %.2f).", found.drop, found.bound)
        if self._must_hold(student) and found.bound > estimator.allowed + POSSIBLE_GAIN:
            return False
        self.built.append(search_sizes(self._setup.context(start), self._built_ms))
        return self.built[-1].file.meets_budget

    def _sweep(self, student: Backbone | None) -> _Swept | None:
        """A ViT's fastest form that holds the budget, if that beats all others so far."""
        pool, estimator, vit = self.pool, self._estimator, self.fastest_vit
        max_ms = min(PRUNING_GAIN * self._built_ms, vit.milliseconds if vit else math.inf)
        # The original is the last resort, so it need not be accepted.
        is_needed = student is None and max_ms == math.inf
        if not isinstance(estimator, AccuracyCriterion):
            if is_needed:
                return self._least_size()
            return self._sweep_forms(student, max_ms)
        model = pool.own.model
        if student:
            model = pool.taught(student).model if student.step.trains else pool.untaught(student)
        cuts, milliseconds = self._sweep_with_refits(model, estimator, max_ms)
        if milliseconds >= max_ms:
            return None
        if student and list(cuts) == sweep.UNCUT and estimator.excess(estimator.answers(model)) > 0:
            return None
        return _Swept(student, cuts, milliseconds)

    def _least_size(self) -> _Swept:
        """Where the original's front starts. That is its own size, but for an embedding's recall.

        A smaller input turns all embeddings alike, so their divergence overstates what it costs.
        """
        model = self.pool.own.model
        problem = self._setup.problem
        found = _Swept(None, [], math.inf)
        if model.card.labels or not (problem.metric.needs_labels and problem.constraints.max_drop):
            return found
        for size in reversed(sweep.input_sizes(model)[:-1]):
            (trial := copy.deepcopy(model)).resize(size)
            bound = self._estimator.of_trial(trial).bound
            log.info("At %dx%d px it loses at most %.2f points.", *size, bound)
            if bound > (1 - ROUNDING_SHARE) * self._estimator.allowed:
                break
            found = _Swept(None, [Resize(size=size)], math.inf, max(bound, 0))
        return found

    def _sweep_forms(self, student: Backbone | None, max_ms: float) -> _Swept | None:
        """With its head kept, sizes and tokens only rank it. The search of its front cuts it."""
        start, estimator = self.pool.taught(student) if student else self.pool.own, self._estimator
        found, floor = None, 0.0
        for form in (each for each in forms_of(start, self._setup) if each.milliseconds < max_ms):
            model, few = form.model(), estimator.screening
            if few.is_hopeless(few.answers(model)):
                break
            if (bound := estimator.of_trial(model).bound) > estimator.allowed:
                break
            floor = floor if form.cuts else bound
            log.info("%s holds the budget, in about %.3g ms.", form.name, form.milliseconds)
            found = _Swept(student, [], form.milliseconds, floor)
        return found

    def _sweep_with_refits(
        self, model: Model, criterion: AccuracyCriterion, max_ms: float
    ) -> tuple[Sequence[Pass], float]:
        """A new head lets far more go, so the least resolution and depth are found first."""
        setup, target, vit = self._setup, self._setup.harness.target, self.fastest_vit
        latency = sweep.fit_latency_model(model, setup.harness)
        spare = ROUNDING_SHARE * criterion.allowed * ("int8" in target.precisions)

        def run() -> dict[str, Any]:
            context = context_for(setup.problem, model, Recipe("start"))
            limits = latency, max_ms, spare
            cuts, *_ = sweep.sweep_resolution_and_depth(model, criterion, context, *limits)
            return Recipe("start", tuple(cuts)).record()

        # A time differs from run to run, so the rivals that set `max_ms` stand for it.
        rivals = [each.file.artifact.sha256 for each in self.built]
        rival = vit and (vit.student and vit.student.step.sha256, [s.record() for s in vit.cuts])
        made = model.identity(), len(model.card.pseudo_labels), len(criterion.images), rivals, rival
        inputs = setup.key, made, setup.constraints, setup.harness.conditions.key(), target.key()
        cuts = from_record(cached("start", inputs, dict[str, Any], run)).passes
        shape = sweep.shape_after(model.vit.structure, cuts)
        return cuts, sweep.predicted_ms(shape, latency, target)

    def _build_vit(self, swept: _Swept) -> None:
        """The form that the sweep accepted, and then the best of its front if there is time."""
        setup, budget = self._setup, self._setup.time_budget
        start, cuts = self._start(swept)
        schedules = [step for step in cuts if isinstance(step, ReduceTokens)]
        is_accepted = bool(cuts) and setup.constraints.max_drop is not None
        if is_accepted and swept.student:
            started, found = budget.spent, self._as_swept(start, cuts)
            self.built.append(found)
            if found.file.meets_budget and budget.left < FRONT_COST * (budget.spent - started):
                return
        # The front has the tokens chosen again, together with the heads and units.
        if rest := tuple(step for step in cuts if step not in schedules):
            model = copy.deepcopy(start.model)
            done = apply_recipe(setup.problem, model, Recipe("start", rest)).passes
            tokens = schedules[0].counts(model.vit.structure) if schedules else []
            start = replace(start, model=model, steps=[*start.steps, *done], tokens=tokens)
        self.built.append(run_search(setup.context(replace(start, floor=swept.floor))))

    def _start(self, swept: _Swept) -> tuple[StartingPoint, list[Pass]]:
        """A student is taught at the size that it will have, which takes far less time."""
        student, cuts = swept.student, list(swept.cuts)
        if not student:
            return self.pool.own, cuts
        if cuts and isinstance(first := cuts[0], Resize) and not student.step.trains:
            assert isinstance(first.size, tuple)
            return self.pool.taught(student, first.size), cuts[1:]
        return self.pool.taught(student), cuts

    def _as_swept(self, start: StartingPoint, cuts: list[Pass]) -> Outcome:
        """In INT8, with more tokens if rounding costs too much, or else in float."""
        search = self._setup.context(start)
        files, recipes = CandidateFiles(search), []
        if "int8" in search.harness.target.precisions:
            rounding = [Quantize(mode="auto"), *start.estimator.last_steps]
            forms = [cuts, *sweep.with_more_tokens(start.model.vit.structure, cuts)]
            recipes = [[*form, *rounding] for form in forms]
        for steps in [*recipes, cuts]:
            if (found := timed_outcome(search, files, steps)).file.meets_budget:
                break
        return replace(found, front=[found.forecast])


def check_searchable(model: Model) -> None:
    structure, name = model.network.structure, model.card.source.name
    if model.scheme or any(block.reduction for block in structure.blocks):
        raise InputError(
            f"This bundle of {name} is already quantized, or has its tokens reduced. Search from "
            "the model before that."
        )


def warn_if_too_few_score(images: int, constraints: Constraints) -> None:
    """Before the long work. The verdict then says how many this model's answers call for."""
    if constraints.max_drop is not None and images * constraints.max_drop < TO_SCORE:
        log.warning(
            "%d images score, which is likely too few to prove a budget of %g points.",
            *(images, constraints.max_drop),
        )


def warn_if_too_little_time(setup: SearchSetup, passes_after: float) -> None:
    """Before the long work, as measuring the original and a winner cannot be cut short."""
    budget, each = setup.time_budget, ONE_AT_A_TIME * setup.speed(setup.model).in_float
    passes = (1 + SCORING_COST) * budget.scoring + TIMING_COST + passes_after
    if (least := budget.spent + each * passes) > budget.seconds:
        log.warning(
            "This cannot keep to a --time-budget of %g minutes: measuring alone takes about %.1f. "
            "Give more time, a --limit, or --no-analysis.",
            *(budget.seconds / 60, least / 60),
        )


@dataclass(frozen=True)
class Found:
    """The bundles are among the scratch files. `single` is the model that a cascade beat."""

    winner: Path
    single: Path | None
    record: SearchRecord


def find_winner(
    setup: SearchSetup, students: Sequence[Backbone], cascade: bool, passes_after: float, run: Path
) -> Found:
    """Time is kept back to measure it, and for `passes_after` passes of the original over an image.

    The recipes of the front are written in `run`.
    """
    model, time_budget, constraints = setup.model, setup.time_budget, setup.constraints
    speed = setup.speed(model)
    time_budget.kept = ONE_AT_A_TIME * (TIMING_COST + passes_after) * speed.in_float
    time_budget.each = SCORING_COST * speed.in_float
    for_cascade = CASCADE_SHARE * max(time_budget.left, 0) if cascade else 0
    time_budget.kept += for_cascade
    if constraints.max_drop is not None:  # a latency beside it bounds only a cascade's worst case
        problem = replace(setup.problem, constraints=replace(constraints, max_latency=None))
        setup = replace(setup, problem=problem)
    discard(setup.scratch)
    by_labels = can_refit(model, setup.problem)
    pool = _with_refits(setup, students) if by_labels else _without_refits(setup, students)
    outcome = single = search_backbones(pool)
    if cascade:
        time_budget.kept -= for_cascade
        outcome = search_cascade(pool, single, constraints.max_latency) or single
    count = len(pool.own.estimator.images)
    _warn_if_too_few_judge(count, constraints)
    if not outcome.file.meets_budget and constraints.max_drop is not None:
        log.warning(
            "No candidate was shown to be safely within the budget. The closest may lose up to "
            f"{outcome.file.estimate.bound:.2f} points on new images."
        )
    if cascade and outcome is single:
        log.warning("No cascade beat the best single model, so the bundle holds that.")
    record = SearchRecord(
        winner=outcome.forecast.as_candidate(RECIPE_FILE),
        front=list(_written(outcome.front, run)),
        judged_by="labels" if by_labels else "answers",
        judging_images=count,
        judges=pool.judged_by,
        probes=outcome.latency_samples,
        time_budget_s=time_budget.seconds,
        seconds=time_budget.spent,
    )
    beaten = None if outcome is single else single.file.artifact.folder
    return Found(outcome.file.artifact.folder, beaten, record)


def _with_refits(setup: SearchSetup, students: Sequence[Backbone]) -> StudentPool:
    """All labelled images judge, where the original's features for them are at hand already."""
    model, problem = setup.model, setup.problem
    count = max(2 * setup.counts(model).judging, MIN_IMAGES_PER_CLASS * len(model.card.labels))
    count = JUDGING_IMAGES if model.card.probed_on else min(count, JUDGING_IMAGES)
    criterion = criterion_for(model, problem, count, setup.harness, LABELLED_MARGIN)
    own = StartingPoint(model, [], criterion, len(setup.problem.images))
    return _announced(StudentPool(setup, own, list(students)))


def _without_refits(setup: SearchSetup, students: Sequence[Backbone]) -> StudentPool:
    """A student that knows the classes needs few images to fit, and many to be judged."""
    knows = any(student.knows_classes for student in students)
    estimator, fitting = without_refits(
        setup, FITTING_BESIDE_STUDENTS if knows else MAX_FITTING_IMAGES
    )
    own = StartingPoint(setup.model, [], estimator, fitting)
    pool = _announced(StudentPool(setup, own, list(students)))
    pool.prepare_without_refits(estimator)
    return pool


def _announced(pool: StudentPool) -> StudentPool:
    count, minutes = len(pool.own.estimator.images), max(pool.setup.time_budget.left, 0) / 60
    log.info("Searching, with %d images to judge by and %.1f minutes.", count, minutes)
    return pool


def _written(front: Sequence[Forecast], run: Path) -> Iterator[Candidate]:
    for number, forecast in enumerate(front, start=1):
        file = f"{FRONT_FOLDER}/{number}.yaml"
        write_text(run / file, as_yaml(forecast.recipe.record() | {"name": f"front-{number}"}))
        yield forecast.as_candidate(file)


def _warn_if_too_few_judge(images: int, constraints: Constraints) -> None:
    if constraints.max_drop == 0:
        log.warning("No number of images can show a drop of exactly 0. Allow a little.")
    elif images < (needed := math.ceil(TO_JUDGE / (constraints.max_drop or math.inf))):
        log.warning(
            "%d images judge candidates, and it takes about %d to resolve a budget of %g points. "
            "Give more that do not score, and the --time-budget to use them.",
            *(images, needed, constraints.max_drop),
        )
