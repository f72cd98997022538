"""One race from end to end: for `search`, for the pass `shrink`, and for the baselines' rows."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat

from vitedge.data.folders import ImageFile
from vitedge.data.sizes import usual_tiles
from vitedge.deploy.harness import Harness
from vitedge.measure import results
from vitedge.models.model import Model
from vitedge.passes.teach import JUDGING_IMAGES
from vitedge.pipeline.baselines import Baseline
from vitedge.pipeline.build import apply_recipe, keep_answers
from vitedge.pipeline.recipe import Recipe, as_yaml
from vitedge.pipeline.run_folder import FRONT_FOLDER, RECIPE_FILE
from vitedge.recipe_search.bank_judge import BankJudge
from vitedge.recipe_search.cascade import search_cascade
from vitedge.recipe_search.judge import CNN_INT8_GMACS, READING_GMACS, Judge
from vitedge.recipe_search.latency import Timer
from vitedge.recipe_search.pixel_judge import PixelJudge
from vitedge.recipe_search.proposers import load_student
from vitedge.recipe_search.race import LIKELY, Backbone, Candidate, Deadline, Race, Rung
from vitedge.runtime.manifest import content_key
from vitedge.support.constraints import Constraints
from vitedge.support.files import write_text
from vitedge.support.messages import InputError, log
from vitedge.tasks.metrics import Metric
from vitedge.tasks.task import ANOMALY, SEGMENTATION
from vitedge.training.features import images_at_once, logits_of
from vitedge.training.problem import Problem

# Images times points. A loss of 1 point changes about 3 answers in 100, so that it takes this many
# images for the 95% interval to be no wider than the loss.
TO_SCORE = 1200
# With fewer, the margin takes over half of the budget.
TO_JUDGE = 300
# Of the time that is left, the most that is lent to a cascade, and to the baselines.
CASCADE_SHARE, BASELINES_SHARE = 0.2, 0.25
# Each takes about as long as this work: a small CNN's row, its training, and a cascade.
ROW_GMACS, TRAINING_GMACS, CASCADE_GMACS = 4000, 10_000, 20_000
# With no time for a trial, a baseline is trained if that should leave at most this share of errors.
HELPS = 0.85
JUDGES: dict[str, type[Judge]] = {ANOMALY: BankJudge, SEGMENTATION: PixelJudge}


@dataclass(frozen=True)
class Found:
    """The bundles are among the scratch files. `single` is the model that a cascade beat."""

    winner: Path
    single: Path | None
    record: results.SearchRecord


@dataclass
class Contest:
    """`one_pass` is the seconds that the `original` takes over an image, on this machine."""

    original: Model
    problem: Problem
    harness: Harness
    scratch: Path
    deadline: Deadline = field(default_factory=Deadline)
    one_pass: float = 1
    judging_images: int = JUDGING_IMAGES

    def enter(
        self, students: Sequence[Backbone], baselines: Sequence[Baseline], baselines_may_win: bool
    ) -> None:
        """A baseline that is also a student runs once, as both."""
        original, problem, limits = self.original, self.problem, self.problem.constraints
        backbones = {each.model.card.source.sha256: each for each in students}
        self._baselines: list[tuple[Baseline, Backbone | None]] = []
        for baseline in baselines:
            backbone = None
            with suppress(InputError):  # it then gets its row as it would in `compress`
                if baseline.student:
                    loaded = load_student(baseline.student, original, self.harness.target)
                    loaded.may_win = baselines_may_win
                    backbone = backbones.setdefault(loaded.model.card.source.sha256, loaded)
            self._baselines.append((baseline, backbone))
        if limits.max_drop is not None:  # a latency beside it bounds only a cascade's worst case
            problem = replace(problem, constraints=replace(limits, max_latency=None))
        self._roles = roles = judge_for(original).roles_for(original, problem, self.judging_images)
        parts = problem.images, roles.labelled, roles.confirming, roles.judging
        key = content_key(original.identity(), [[x.key() for x in part] for part in parts])
        entrants = [Backbone(original), *backbones.values()]
        tiles = usual_tiles(problem.labelled, original.card.preprocessing)
        has_limit = limits.max_latency is not None
        timer = Timer([x.model for x in entrants], self.harness, has_limit, tiles)
        self.judge = judge_for(original)(entrants, problem, roles, timer, self.scratch, key)
        pace = self.one_pass / (original.gmacs() + READING_GMACS)
        self.race = Race(self.judge, self.deadline, pace, problem.constraints.max_latency)
        self._cut_short, self.unfinished = set[str](), set[str]()

    def find_winner(self, cascade: bool, run: Path) -> Found:
        """The recipes of the front are written in `run`."""
        judge, deadline, limits = self.judge, self.deadline, self.problem.constraints
        count, left = len(self._roles.judging), max(deadline.left, 0)
        facts = len(judge.field), count, left / 60
        log.info(
            "Racing %d candidates, with %d images to compare them on and at most %.1f minutes.",
            *facts,
        )
        training = TRAINING_GMACS * (judge.errors_left <= HELPS)
        both = ROW_GMACS + (ROW_GMACS + CNN_INT8_GMACS) * judge.timer.has_int8
        rows = sum(both + training * bool(taught) for _, taught in self._baselines)
        for_baselines = min(BASELINES_SHARE * left, rows * self.race.pace)
        for_cascade = min(CASCADE_SHARE * left, CASCADE_GMACS * self.race.pace) * cascade
        deadline.lent += for_baselines + for_cascade
        winner = single = self.winner()
        # The one model will be scored beside the cascade, which takes no longer.
        for_scoring = 2 * deadline.runs * single.milliseconds / 1000
        deadline.lent += for_scoring - for_cascade
        if cascade and not self.race.was_interrupted:
            with self.race.until_interrupted():
                winner = search_cascade(self.race, judge, single, limits) or single
        deadline.lent -= for_baselines + for_scoring
        if cascade and winner is single:
            log.warning("No cascade beat the best single model, so the bundle holds that.")
        _warn_if_too_few_judge(count, limits, self.problem.metric)
        assert winner.file and single.file
        record = results.SearchRecord(
            winner=_recorded(winner, RECIPE_FILE),
            front=[*self._written_front(run)],
            judged_by="labels" if self._roles.labelled else "answers",
            judging_images=count,
            judges=[*judge.estimate.anchor.judges] if judge.estimate.anchor else [],
            probes=len(judge.timer.model.samples),
            time_budget_s=deadline.seconds,
            seconds=deadline.spent,
        )
        beaten = None if winner is single else single.file.artifact.folder
        return Found(winner.file.artifact.folder, beaten, record)

    def winner(self) -> Candidate:
        """If none holds the budget: the fastest for a latency, and else the original, uncut."""
        race = self.race
        found = race.run() or (self._fastest() if race.max_ms else self._uncut())
        if found.is_original and not race.max_ms:
            log.warning("No candidate was shown to be safely within the budget, so nothing is cut.")
        # Its own backbone needs no second row.
        self._baselines = [each for each in self._baselines if each[1] is not found.backbone]
        return found

    def _fastest(self) -> Candidate:
        found = min(self.judge.field, key=lambda x: (not x.backbone.may_win, x.milliseconds))
        if not found.file:
            self.judge.advance(found, Rung.ALL_IMAGES)
            self.judge.build(found)
        return found

    def _uncut(self) -> Candidate:
        """In INT8 if that loses no more than is allowed, which is worth even time that is lent."""
        found, race, deadline = self.judge.uncut, self.race, self.deadline
        has_time = race.seconds(found, [Rung.BUILT]) < deadline.left + deadline.lent
        if (has_time or not deadline.is_firm) and not (found.file or race.was_interrupted):
            self.judge.build(found)
        if found.is_out or not found.file:
            self.judge.build(found := replace(found, is_float=True))
        return found

    def baseline_rows(self) -> Iterator[Baseline]:
        """Each at its fastest size that is likely to hold the budget, or else at its own.

        It is trained as the race's candidates are, if that helps. One that time leaves less than
        this is among those `cut_short`, as is any that the caller leaves `unfinished`.
        """
        self.unfinished = {baseline.name for baseline, _ in self._baselines}
        for done, (baseline, backbone) in enumerate(self._baselines):
            own = [x for x in self.judge.field if x.backbone is backbone and x.is_taught]
            if not self.may_go_on(baseline.name, ROW_GMACS):
                log.warning("%s has no row, as no time was left for it.", baseline.name)
            elif not own:
                yield baseline
            else:
                later = len(self._baselines) - done - 1
                best, had_its_turn = self._trained_if_better(self._best_size(own), later)
                is_own_size = best.size == best.backbone.model.card.preprocessing.size
                name = baseline.name + f"@{max(best.size)}" * (not is_own_size)
                self._cut_short |= set() if had_its_turn else {name}
                self.unfinished = self.unfinished - {baseline.name} | {name}
                log.info("Teaching %s these classes.", name)
                yield Baseline(name, self.judge.made(best)[0], None)

    @property
    def cut_short(self) -> list[str]:
        """By the names of their rows."""
        return sorted(self._cut_short | self.unfinished)

    def may_go_on(self, baseline: str, gmacs: float = ROW_GMACS + CNN_INT8_GMACS) -> bool:
        """To a row of that baseline, which takes so much work. If not, it is `cut_short`."""
        if not (has_time := self._has_time_for(gmacs)):
            self._cut_short.add(baseline)
        return has_time

    def _has_time_for(self, gmacs: float) -> bool:
        return not self.race.was_interrupted and gmacs * self.race.pace < self.deadline.left

    def _best_size(self, sizes: Sequence[Candidate]) -> Candidate:
        race, allowed = self.race, self.judge.allowed
        for scout in (each for each in sizes if each.is_scout and not each.estimate):
            race.advance(scout, Rung.FEW_IMAGES)
        while True:
            outlooks = [*filter(None, map(race.outlook, sizes))]
            likely = [x for x in outlooks if race.chance_below(x.drop, x.spread, allowed) >= LIKELY]
            fastest = min(likely, key=lambda each: each.candidate.milliseconds, default=None)
            best = fastest.candidate if fastest else max(sizes, key=lambda each: each.size)
            if best.rung > Rung.PROPOSED:
                return best
            race.advance(best, Rung.FEW_IMAGES)

    def _trained_if_better(self, candidate: Candidate, later: int) -> tuple[Candidate, bool]:
        """Training harms where each class has few images. Also give whether time sufficed.

        A trial leaves so many `later` baselines their shares, and training leaves just their rows.
        """
        race, trained = self.race, replace(candidate, is_float=True, is_trained=True)
        trial = [x for x in (Rung.ALL_IMAGES, Rung.ONE_FOLD) if x > candidate.rung]
        helps = self.judge.errors_left <= HELPS
        # Where it is sure to help, the trial must not take the time that training needs.
        seconds = race.seconds(trained, trial + [Rung.BUILT] * helps)
        if is_tried := not trial or (1 + later) * seconds <= self.deadline.left:
            for rung in trial:
                race.advance(candidate, rung)
            assert candidate.untrained and candidate.estimate
            # The trial learned only half of the images, so a tie goes to training.
            helps = candidate.drop <= candidate.untrained.drop + candidate.estimate.error
        seconds = race.seconds(trained, [Rung.BUILT]) + later * ROW_GMACS * race.pace
        if helps and seconds <= self.deadline.left:
            return candidate if is_tried else trained, True
        return candidate.untrained or candidate, is_tried and not helps

    def _written_front(self, run: Path) -> Iterator[results.Candidate]:
        front: list[Candidate] = []
        for each in sorted(self.judge.field, key=lambda each: each.milliseconds):
            if each.is_judged and (not front or each.drop < front[-1].drop):
                front.append(each)
        for number, each in enumerate(reversed(front), start=1):
            recipe, file = self.judge.trials.recipe(each), f"{FRONT_FOLDER}/{number}.yaml"
            rounded = replace(recipe, passes=(*recipe.passes, *self.judge.roundings(each)[0]))
            record = (each.file.recipe if each.file else rounded).record()
            write_text(run / file, as_yaml(record | {"name": f"front-{number}"}))
            yield _recorded(each, file)


def judge_for(model: Model) -> type[Judge]:
    return JUDGES.get(model.card.output_kind, Judge)


def without_shrink(problem: Problem, source: Model, harness: Harness, recipe: Recipe) -> Recipe:
    """With the passes that `shrink` chooses in its place, which is the last."""
    if not recipe.judging_images:
        return recipe
    model, earlier = copy.deepcopy(source), replace(recipe, passes=recipe.passes[:-1])
    keep_answers(problem, model, recipe.passes)
    earlier = apply_recipe(problem, model, earlier)
    with TemporaryDirectory() as scratch:
        contest = Contest(
            model, problem, harness, Path(scratch), judging_images=recipe.judging_images
        )
        contest.enter([], [], baselines_may_win=False)
        log.info("The model may lose %.2g points.", contest.judge.allowed)
        file = contest.winner().file
    assert file
    source.card.note_fitted(file.model.card.fitted_on)
    return replace(earlier, passes=(*earlier.passes, *file.recipe.passes))


def race_baselines(
    source: Model, baselines: Sequence[Baseline], problem: Problem, harness: Harness, images: int
) -> list[Baseline]:
    """Beside a model that `shrink` sizes and trains, they get the same."""
    if not any(each.student for each in baselines):
        return list(baselines)
    with TemporaryDirectory() as scratch:
        contest = Contest(source, problem, harness, Path(scratch), judging_images=images)
        contest.enter([], baselines, baselines_may_win=False)
        return [*contest.baseline_rows()]


def seconds_per_pass(model: Model, images: Sequence[ImageFile]) -> float:
    some = images[: images_at_once(model.card.preprocessing)]
    return min(repeat(lambda: logits_of(model, some, False), number=1, repeat=2)) / len(some)


def check_searchable(model: Model) -> None:
    structure, name = model.network.structure, model.card.source.name
    if model.scheme or any(block.reduction for block in structure.blocks):
        raise InputError(
            f"This bundle of {name} is already quantized, or has its tokens reduced. Search from "
            "the model before that."
        )


def warn_if_too_few_score(images: int, constraints: Constraints, metric: Metric) -> None:
    """Before the long work. The verdict then says how many this model's answers call for."""
    needed = TO_SCORE * _noise(metric)
    if constraints.max_drop is not None and images * constraints.max_drop < needed:
        log.warning(
            "%d test images are likely too few to prove a budget of %g points.",
            *(images, constraints.max_drop),
        )


def _noise(metric: Metric) -> float:
    """Of one image, against that of a right or wrong answer."""
    return metric.unseen / 2 if 0 < metric.unseen < 1 else 1


def _warn_if_too_few_judge(images: int, constraints: Constraints, metric: Metric) -> None:
    needed = math.ceil(TO_JUDGE * _noise(metric) / (constraints.max_drop or math.inf))
    if constraints.max_drop == 0:
        log.warning("No number of images can show a drop of exactly 0. Allow a little.")
    elif images < needed:
        log.warning(
            "Candidates are compared on %d images, and it takes about %d to resolve a budget of "
            "%g points. So the search is cautious. About %d more training images "
            "would allow more speed.",
            *(images, needed, constraints.max_drop, needed - images),
        )


def _recorded(candidate: Candidate, file: str) -> results.Candidate:
    estimate = candidate.estimate
    assert estimate
    return results.Candidate(
        recipe=file,
        latency_ms=candidate.milliseconds,
        divergence=candidate.divergence,
        drop=estimate.drop,
        drop_bound=estimate.bound,
        agreement=estimate.agreement,
    )
