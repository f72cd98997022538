"""What a search starts from, its time, and making and judging a candidate's bundle."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from timeit import timeit

from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.data.roles import balanced_draw, draw, inseparable
from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.deploy.harness import Harness
from vitedge.measure.results import Candidate
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.passes.base import Pass
from vitedge.passes.calibration import Calibration, CalibrationImages
from vitedge.passes.teach import JUDGING_IMAGES, MAX_UNLABELLED
from vitedge.pipeline.build import apply_recipe, export_bundle
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.by_teacher import TeacherEstimator
from vitedge.recipe_search.estimator import MAX_DROP, AccuracyEstimator, Estimate, trial_logits
from vitedge.recipe_search.space import search_space, single_changes
from vitedge.runtime.manifest import BUNDLE_FOLDER
from vitedge.support.cache import cached
from vitedge.support.constraints import Constraints
from vitedge.support.defaults import TIMED_RUNS
from vitedge.support.messages import InputError, log
from vitedge.training.features import images_at_once, logits_of
from vitedge.training.problem import Problem
from vitedge.training.supervised import require_labels

# Costs are in passes of the whole model over one image, in float32 or as a trial runs it.
RANKING_COST = 4.6
TRIAL_COST = 0.45
JUDGING_COST = 3.5
BUILD_COST = 5.0
# The shares of the time.
RANKING, SENSITIVITY, JUDGING, BUILD, PSEUDO_LABELS = 0.08, 0.10, 0.40, 0.10, 0.15
MIN_IMAGES_PER_CLASS = 10
MAX_FITTING_IMAGES = 4000
# Labels are noisier than a teacher's probabilities, so most of the images should judge.
FITTING_BESIDE_LABELS = 192
NAME = "search"
# A candidate takes about this share of the original's time.
CANDIDATE_SHARE = 0.6
SHARE_OF_LATENCY = 0.98
# A smaller gain in speed is worth neither a loss of accuracy nor a second model.
MIN_GAIN = 1.05


@dataclass
class TimeBudget:
    """Set aside for what follows the search: `kept` seconds, and `each` for each of `scoring`."""

    seconds: float
    kept: float = 0
    scoring: int = 0
    each: float = 0
    started: float = field(default_factory=time.monotonic)

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return self.seconds - self.kept - self.scoring * self.each - self.spent


def affordable(seconds: float, each: float, least: int, most: int) -> int:
    return min(max(int(seconds / each), least), most)


@dataclass(frozen=True)
class SecondsPerImage:
    """Through the whole model."""

    in_float: float
    in_trial: float


@dataclass(frozen=True)
class ImageCounts:
    ranking: int
    sensitivity: int
    judging: int
    calibration: int
    unlabelled: int


def image_counts(seconds: float, speed: SecondsPerImage, changes: int) -> ImageCounts:
    """Each of so many `changes` to the model is tried alone."""
    trials = max(changes, 1) * TRIAL_COST * speed.in_trial
    return ImageCounts(
        ranking=affordable(RANKING * seconds, RANKING_COST * speed.in_float, 16, 192),
        sensitivity=affordable(SENSITIVITY * seconds, trials, 4, 96),
        judging=affordable(JUDGING * seconds, JUDGING_COST * speed.in_trial, 48, 3000),
        calibration=affordable(BUILD * seconds, BUILD_COST * speed.in_float, 32, 96),
        unlabelled=affordable(PSEUDO_LABELS * seconds, speed.in_float, 0, MAX_UNLABELLED),
    )


@dataclass(frozen=True)
class StartingPoint:
    """`steps` made `model` from the original. Passes may read the first `fitting` images drawn.

    `tokens` is a schedule that is known to be within the budget, if any is. `floor` is the bound
    of the model with no cuts, where that is known not to be near 0.
    """

    model: Model
    steps: list[Pass]
    estimator: AccuracyEstimator
    fitting: int
    tokens: Sequence[int] = ()
    floor: float = 0


def can_refit(model: Model, problem: Problem) -> bool:
    """Whether the labelled images are enough to give each candidate a head of its own."""
    if min(len(problem.labelled), JUDGING_IMAGES) < MIN_IMAGES_PER_CLASS * len(model.card.labels):
        return False
    if not model.card.labels or not model.network.classifier():
        return False
    try:
        require_labels(balanced_draw(problem.labelled, JUDGING_IMAGES), model.card, "A search")
    except InputError:
        return False
    return True


@dataclass(frozen=True)
class SearchContext:
    """`key` stands for the original and for the images that do not score."""

    start: StartingPoint
    problem: Problem
    harness: Harness
    counts: ImageCounts
    speed: SecondsPerImage
    time_budget: TimeBudget
    scratch: Path
    key: object

    @property
    def constraints(self) -> Constraints:
        return self.problem.constraints

    def recipe(self, pruning_images: int) -> Recipe:
        """With no passes yet. Those that it gets cannot reach the images that judge."""
        images, most = self.counts.calibration, self.start.fitting
        drawn = Calibration(images=min(images, most), pruning_images=min(pruning_images, most))
        return Recipe(NAME, (), drawn)

    @property
    def seconds_to_judge(self) -> float:
        return CANDIDATE_SHARE * len(self.start.estimator.images) * self.speed.in_trial

    @property
    def seconds_to_build(self) -> float:
        return BUILD_COST * self.counts.calibration * self.speed.in_float + self.seconds_to_judge

    def has_time(self) -> bool:
        """To judge one more subnet, and still build one."""
        return self.time_budget.left > self.seconds_to_judge + self.seconds_to_build


@dataclass(frozen=True)
class SearchSetup:
    """What all of a search's starting points share. `model` is the original.

    Speeds and counts are cached, so that a stopped search goes on with the same numbers of images.
    """

    model: Model
    problem: Problem
    harness: Harness
    time_budget: TimeBudget
    scratch: Path
    key: str

    @property
    def constraints(self) -> Constraints:
        return self.problem.constraints

    def speed(self, model: Model) -> SecondsPerImage:
        measure = partial(_measure_speed, model, self.problem.images)
        return cached("speed", self._inputs(model), SecondsPerImage, measure)

    def counts(self, model: Model) -> ImageCounts:
        changes, speed = 0, self.speed(model)
        if isinstance(model.network, ViT):
            space = search_space(model.vit.structure, self.harness.target.on_gpu)
            changes = len(single_changes(space))
        count = partial(image_counts, self.time_budget.left, speed, changes)
        return cached("counts", self._inputs(model), ImageCounts, count)

    def context(self, start: StartingPoint) -> SearchContext:
        counts, speed = self.counts(start.model), self.speed(start.model)
        shared = self.problem, self.harness, counts, speed, self.time_budget
        return SearchContext(start, *shared, self.scratch, (self.key, len(start.estimator.images)))

    def _inputs(self, model: Model) -> object:
        return self.key, self.harness.conditions.key(), model.card.steps, self.time_budget.seconds


def without_refits(setup: SearchSetup, most_fitting: int) -> tuple[TeacherEstimator, int]:
    """An estimator, and how many images may fit: half, if that is not over `most_fitting`.

    Those that judge come last in the draw, and none is a near copy of one that may fit.
    """
    order = CalibrationImages(setup.problem.images, Calibration()).order
    counts = setup.counts(setup.model)
    problem = setup.problem
    # An embedding's recall is judged by labels, wherever the images that fit come from.
    by_labels = (
        not setup.model.card.labels and problem.metric.needs_labels and bool(problem.labelled)
    )
    least = min(-(-len(order) // 2), FITTING_BESIDE_LABELS if by_labels else most_fitting)
    fitting = min(max(len(order) - counts.judging, least), MAX_FITTING_IMAGES)
    if by_labels and not order[0].class_name:
        fitting = min(len(order), MAX_FITTING_IMAGES)
        fitted_digests = {image.digest for image in order[:fitting]}
        others = (
            each for each in draw(problem.labelled, None) if each.digest not in fitted_digests
        )
        order = [*order[:fitting], *others]
    near = order[: fitting + 2 * counts.judging]
    fitted = set(near[:fitting])
    apart = {image for some in inseparable(near) if fitted.isdisjoint(some) for image in some}
    judging = [image for image in near if image in apart][: counts.judging]
    if not judging:
        raise InputError(
            f"A search needs images that only judge its candidates, and the {len(order)} that do "
            "not score leave none. Give more different images with --calibration."
        )
    allowed = MAX_DROP if setup.constraints.max_drop is None else setup.constraints.max_drop
    return TeacherEstimator(setup.model, judging, allowed, setup.harness, problem.metric), fitting


def _measure_speed(model: Model, pool: Sequence[ImageFile]) -> SecondsPerImage:
    def per_image(run: Callable[[Sequence[ImageFile]], object], batches: int) -> float:
        run(pool[:1])
        some = pool[: batches * images_at_once(model.card.preprocessing)]
        return timeit(partial(run, some), number=1) / len(some)

    in_float = per_image(partial(logits_of, model), 1)
    return SecondsPerImage(in_float, per_image(lambda some: trial_logits([model], some, ""), 2))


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
        """It is not held to the budget by itself."""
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
