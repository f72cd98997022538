"""A search from end to end: planning its time, running it, and recording what it found."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vitedge.measure.results import Candidate, SearchRecord
from vitedge.models.model import Model
from vitedge.passes.shrink import JUDGING_IMAGES
from vitedge.pipeline.recipe import as_yaml
from vitedge.pipeline.run_folder import FRONT_FOLDER, RECIPE_FILE
from vitedge.recipe_search.backbones import search_backbones
from vitedge.recipe_search.candidates import Forecast
from vitedge.recipe_search.cascade import search_cascade
from vitedge.recipe_search.context import (
    MAX_FITTING_IMAGES,
    MIN_IMAGES_PER_CLASS,
    SearchSetup,
    StartingPoint,
    can_refit,
    without_refits,
)
from vitedge.recipe_search.criterion import criterion_for
from vitedge.recipe_search.estimator import MARGIN
from vitedge.recipe_search.students import Backbone, StudentPool
from vitedge.support.constraints import Constraints
from vitedge.support.files import discard, write_text
from vitedge.support.messages import InputError, log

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
