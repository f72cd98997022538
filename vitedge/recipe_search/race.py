"""The race: asynchronous successive halving (Li et al., 2020), until the winner is clear.

The favourite is the best candidate that is likely to hold the budget as it is. Its rivals, which
may need training, are ranked by what they may gain on it for their cost. Each rung has half the
places of the one before.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from statistics import NormalDist, fmean
from typing import Protocol

from torch import Tensor

from vitedge.deploy.artifact import Artifact
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.passes.base import Pass
from vitedge.passes.teach import NewReadout, Student
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.estimator import Estimate
from vitedge.support.messages import log

LIKELY, FAIR, HOPEFUL = 0.8, 0.6, 0.15
# A smaller gain in speed is worth neither a loss of accuracy nor a second model.
MIN_GAIN = 1.05
# A rival's chance, times the logarithm of the speed that it would gain.
WORTH_TRYING, WORTH_TRAINING = 0.025, 0.08
# Under a latency budget, the points that a rival must win.
MIN_POINTS = 0.2
# How far the share of a head's errors that training leaves differs between candidates.
ERRORS_LEFT_SPREAD = 0.12
# Trained blocks make other mistakes, which moves an estimate by this share of its error.
NEW_MISTAKES = 0.5
MAX_TRAINED = 8
MIN_GMACS_TO_PACE = 50
# Steps overrun, so this many times what the favourite needs is kept back for it.
RESERVE = 1.4
# Of the race's time, the most that rivals may take on each rung before training.
UNTRAINED_SHARE = 0.15
# Trials are in float. Rounding then adds about so many points, or that share of a smaller budget.
ROUNDING_LOSS = 0.2
# Of a latency budget, what a prediction may take, and what a file may.
PREDICTED_SHARE, MEASURED_SHARE = 0.95, 0.98


class Rung(IntEnum):
    """How far a candidate has come. Only one that `is_taught` is ever trained."""

    PROPOSED = 0
    FEW_IMAGES = 1
    ALL_IMAGES = 2
    ONE_FOLD = 3
    ALL_FOLDS = 4
    BUILT = 5


TRAINING: tuple[Rung, ...] = Rung.ONE_FOLD, Rung.ALL_FOLDS
PLACES = {Rung.FEW_IMAGES: 8, Rung.ALL_IMAGES: 4, Rung.ONE_FOLD: 2, Rung.ALL_FOLDS: 1}


@dataclass(eq=False)
class Backbone:
    """`model` has the task's classes. With no `student` to put it in place, it is the original.

    Its files have taken `slowness` times as long as was predicted.
    """

    model: Model
    student: Student | None = None
    knows_classes: bool = True
    may_win: bool = True
    slowness: float = 1

    @property
    def is_vit(self) -> bool:
        return isinstance(self.model.network, ViT)


@dataclass(frozen=True)
class BuiltFile:
    artifact: Artifact
    recipe: Recipe
    model: Model


@dataclass(eq=False)
class Candidate:
    """One that `is_taught` gets a new head, and any other keeps its backbone's.

    The ViTs of one `family` differ only in their `depth`. A scout is the first that is tried.

    `answers` are its logits for the images that have judged it. Until there are any, its `estimate`
    is a guess from another that is so far `apart`. A `shortcut` makes its model for a trial
    faster than the `cuts` would. Once it is trained, its `untrained` form runs on beside it.
    """

    name: str
    backbone: Backbone
    cuts: tuple[Pass, ...]
    milliseconds: float
    gmacs: float
    size: tuple[int, int]
    depth: int
    family: object = None
    is_taught: bool = False
    readout: NewReadout | None = None
    rounding: Pass | None = None
    is_float: bool = False
    divergence: float | None = None
    shortcut: Callable[[], Model] | None = None
    is_scout: bool = False
    rung: Rung = Rung.PROPOSED
    is_trained: bool = False
    untrained: "Candidate | None" = None
    answers: Tensor | None = None
    estimate: Estimate | None = None
    apart: float = math.inf
    temperature: float | None = None
    file: BuiltFile | None = None
    is_out: bool = False

    @property
    def is_judged(self) -> bool:
        """On all of the images."""
        return not self.is_out and self.rung in (Rung.ALL_IMAGES, Rung.ALL_FOLDS, Rung.BUILT)

    @property
    def drop(self) -> float:
        return self.estimate.drop if self.estimate else math.inf

    @property
    def is_original(self) -> bool:
        return not (self.backbone.student or self.cuts or self.is_taught)


class Judging(Protocol):
    """`allowed` points may be lost. Training is expected to leave a share of a head's errors."""

    field: list[Candidate]
    allowed: float

    @property
    def errors_left(self) -> float: ...

    def errors(self, drop: float) -> float:
        """The points that a model with that drop is from a faultless score, and one more."""

    def advance(self, candidate: Candidate, rung: Rung) -> None:
        """Give it its answers and its estimate at that rung. A file that fails puts it out."""

    def work(self, candidate: Candidate, rung: Rung, is_trained: bool) -> float:
        """In GMACs."""

    def propose(self, leader: Candidate, gmacs: float) -> None:
        """Add to the field what might beat the leader, with at most so much work."""


@dataclass
class Deadline:
    """Of the `seconds`, some are `kept` for what follows, which runs the winner `runs` times.

    Others are `lent` to what is less needed than a winner, so only a near-winner may take them.
    A race that would end with no winner gets the `overtime` too. Unless it `is_firm`, there is
    always time to quantize the original as a last resort.
    """

    seconds: float = math.inf
    clock: Callable[[], float] = time.monotonic
    kept: float = 0
    lent: float = 0
    runs: int = 0
    overtime: float = 0
    is_firm: bool = True

    def __post_init__(self) -> None:
        self._started = self.clock()

    @property
    def spent(self) -> float:
        return self.clock() - self._started

    @property
    def left(self) -> float:
        return self.seconds - self.kept - self.lent - self.spent


def allowed_in_float(budget: float) -> float:
    return budget - ROUNDING_LOSS * min(budget, 1)


@dataclass(frozen=True)
class Outlook:
    """If a candidate goes on through `rungs`, which take `seconds`: its `drop`, and the `bound`."""

    candidate: Candidate
    rungs: Sequence[Rung]
    seconds: float
    drop: float
    bound: float
    spread: float


@dataclass
class Race:
    """With `max_ms` it is for the most accurate that is no slower, and otherwise for the fastest.

    `pace` is a first guess at the seconds for a GMAC.
    """

    judge: Judging
    deadline: Deadline
    pace: float
    max_ms: float | None = None
    was_interrupted: bool = False
    _paces: dict[object, float] = field(default_factory=dict)
    _trained: dict[Candidate, float] = field(default_factory=dict)
    _spent: dict[Rung, float] = field(default_factory=lambda: dict.fromkeys(Rung, 0.0))
    _led: list[Candidate] = field(default_factory=list)

    def run(self) -> Candidate | None:
        """The winner, built and confirmed. Ctrl-C leaves it to the best so far."""
        with self.until_interrupted():
            while step := self._next_step():
                leader = self.leader
                self.advance(*step)
                if (new := self.leader) and new is not leader and new.estimate:
                    said = "Best so far: %s, in about %.3g ms. It loses %.2f (at most %.2f)."
                    log.info(said, new.name, new.milliseconds, new.drop, new.estimate.bound)
        while self.was_interrupted and (leader := self.leader) and not leader.file:
            self.advance(leader, Rung.BUILT)
        built, deadline = [each for each in self._entrants() if each.file], self.deadline
        if built or self.was_interrupted or not deadline.overtime:
            return min(built, key=self._merit, default=None)
        log.info("With no winner yet, the race may take %.0f s more.", deadline.overtime)
        deadline.seconds, deadline.overtime = deadline.seconds + deadline.overtime, 0
        return self.run()

    @contextmanager
    def until_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.was_interrupted = True
            log.info("Finishing with the best so far. Press Ctrl-C again to stop at once.")

    @property
    def leader(self) -> Candidate | None:
        """The best of those that all images have shown to hold the budget."""
        proved = [each for each in self._entrants() if each.is_judged and self._holds(each)]
        return min(proved, key=self._merit, default=None)

    def advance(self, candidate: Candidate, rung: Rung) -> None:
        started = self.deadline.spent
        if rung == Rung.ONE_FOLD:
            # At once, as Ctrl-C may leave it half changed.
            candidate.untrained, candidate.rung = replace(candidate), rung
            self.judge.field.append(candidate.untrained)
        work = self.judge.work(candidate, rung, bool(candidate.untrained))
        self.judge.advance(candidate, rung)
        candidate.rung, kind = rung, self._kind(candidate, rung)
        self._spent[rung] += (seconds := self.deadline.spent - started)
        known, seen = self._pace(candidate, rung), seconds / work
        # A step that was cached, or was all overhead, says nothing of the next.
        is_telling = seen > known / 10 and work >= MIN_GMACS_TO_PACE
        self._paces[kind] = (known + seen) / 2 if is_telling else known
        if rung in TRAINING and (untrained := candidate.untrained):
            after, before = (self.judge.errors(each.drop) for each in (candidate, untrained))
            self._trained[untrained] = min(after / before, 1)

    def chance_below(self, drop: float, spread: float, limit: float) -> float:
        """Errors are taken to be log-normal, as a guess is off by a factor and not by a sum."""
        ours, most = self.judge.errors(drop), self.judge.errors(limit + 1e-6)
        return NormalDist(math.log(ours), spread / ours + 1e-9).cdf(math.log(most))

    def may_train(self, candidate: Candidate) -> bool:
        has_place = len(self._trained) < MAX_TRAINED and candidate not in self._trained
        return has_place and candidate.is_taught and candidate.rung < Rung.ONE_FOLD

    def seconds(self, candidate: Candidate, rungs: Sequence[Rung]) -> float:
        is_trained = candidate.is_trained or Rung.ONE_FOLD in rungs
        total = self.deadline.runs * candidate.milliseconds / 1000 * (Rung.BUILT in rungs)
        for rung in rungs:
            total += self._pace(candidate, rung) * self.judge.work(candidate, rung, is_trained)
        return total

    def outlook(
        self, candidate: Candidate, seconds: float = math.inf, kept: float = 0, trains: bool = True
    ) -> Outlook | None:
        """With training, unless it holds the budget without, or `seconds` are too few for that.

        If it loses, another has to be finished in its place, which takes `kept` seconds.
        """
        if not (now := candidate.estimate):
            return None
        ahead = [rung for rung in Rung if rung > candidate.rung]
        spread = math.hypot(now.error * math.sqrt(1 - now.share), now.doubt)
        bound = now.bound - now.margin * now.error * (1 - math.sqrt(now.share))
        untrained = [rung for rung in ahead if candidate.is_trained or rung not in TRAINING]
        paths = [(untrained, 0.0, spread)]
        if not candidate.is_taught:  # its file will answer all of the images in any case
            paths.append(([rung for rung in untrained if rung != Rung.ALL_IMAGES], 0.0, spread))
        needs_none = self.max_ms is None and bound + spread <= self._allowed
        if trains and self.may_train(candidate) and not needs_none:
            errors = max(self.judge.errors(now.drop) - 1, 0)
            left = fmean([self.judge.errors_left, *self._trained.values()])
            doubt = math.hypot(left * spread, ERRORS_LEFT_SPREAD * errors, NEW_MISTAKES * now.error)
            paths.insert(0, (ahead, (1 - left) * errors, doubt))
        for rungs, gain, doubt in paths:
            needed = self.seconds(candidate, rungs)
            if not rungs or max(needed, self.seconds(candidate, rungs[:-1]) + kept) <= seconds:
                return Outlook(candidate, rungs, needed, now.drop - gain, bound - gain, doubt)
        return None

    def _next_step(self) -> tuple[Candidate, Rung] | None:
        for scout in (each for each in self.judge.field if each.is_scout and not each.estimate):
            if 4 * self.seconds(scout, [Rung.FEW_IMAGES]) < self.deadline.left:
                return scout, Rung.FEW_IMAGES
        favourite = self._favourite()
        # The original is only the last resort, so no time is kept back for it.
        kept = favourite.seconds if favourite and not favourite.candidate.is_original else 0
        kept *= RESERVE
        # With no other favourite, a rival is what stands between the user and an uncut model.
        is_needed = not (favourite and (kept or favourite.candidate.file))
        whole = self.deadline.left + self.deadline.lent
        rivals = self._rivals(favourite, whole if is_needed else self.deadline.left, kept)
        most = UNTRAINED_SHARE * (whole + sum(self._spent.values()))
        has_leader = self.leader and not self.leader.is_original
        # A few images cost little, and may show one that could take an unproved favourite's place.
        if self._spent[Rung.FEW_IMAGES] < most or is_needed:
            hopefuls = rivals if has_leader else self._rivals(favourite, whole, 0)
            for each in hopefuls[: PLACES[Rung.FEW_IMAGES]]:
                if has_leader and self._is_ready(each):  # which may spare its slower kin
                    return each.candidate, each.rungs[0]
                is_new = each.rungs[0] == Rung.FEW_IMAGES
                if is_new and self.seconds(each.candidate, each.rungs[:1]) + kept < whole:
                    return each.candidate, Rung.FEW_IMAGES
        # It is judged before any rival's dearer steps, while there is time for another if it fails.
        if not has_leader and favourite and favourite.candidate.rung < Rung.ALL_IMAGES:
            return favourite.candidate, favourite.rungs[0]
        rivals = [each for each in rivals if each.candidate.rung > Rung.PROPOSED]
        if self._spent[Rung.ALL_IMAGES] > most:
            rivals = [x for x in rivals if x is rivals[0] or x.candidate.rung >= Rung.ALL_IMAGES]
        for rung, places in PLACES.items():
            for rival in (each for each in rivals[:places] if each.rungs[0] == rung):
                return rival.candidate, rung
        if not favourite or (not favourite.rungs and favourite.candidate in self._led):
            return None
        if favourite.rungs[1:] or favourite.candidate in self._led:
            return favourite.candidate, favourite.rungs[0]
        self._led.append(favourite.candidate)
        self.judge.propose(favourite.candidate, (self.deadline.left - kept) / self.pace)
        self._spent = dict.fromkeys(Rung, 0.0)  # the newcomers get their own shares
        return self._next_step()

    def _favourite(self) -> Outlook | None:
        able = self._outlooks(self.deadline.left + self.deadline.lent, 0, trains=False)
        if self.max_ms is not None:
            return min(able, key=lambda x: (not x.candidate.is_original, x.drop), default=None)
        if (leader := self.leader) and not leader.is_original:
            likely = [each for each in able if self._chance(each) >= LIKELY]
            return min(likely, key=lambda each: each.candidate.milliseconds, default=None)
        # With nothing to fall back on yet, a fair chance of much speed beats a sure one of little.
        slowest = max(each.milliseconds for each in self.judge.field)

        def promise(each: Outlook) -> float:
            return self._chance(each) * math.log(slowest / each.candidate.milliseconds)

        return max((x for x in able if self._chance(x) >= FAIR), key=promise, default=None)

    def _is_ready(self, outlook: Outlook) -> bool:
        """A few images give it a fair chance to lead, with no training."""
        is_tried = outlook.rungs == [Rung.ALL_IMAGES, Rung.BUILT]
        return self.max_ms is None and is_tried and self._chance(outlook) >= FAIR

    def _rivals(self, favourite: Outlook | None, left: float, kept: float) -> list[Outlook]:
        """The most promising first. One that is ready to lead may take time that is lent."""
        untrained = self._outlooks(self.deadline.left + self.deadline.lent, kept, trains=False)
        ready = {each.candidate: each for each in untrained if self._is_ready(each)}
        able = [*({x.candidate: x for x in self._outlooks(left, kept, True)} | ready).values()]
        slowest = max(each.milliseconds for each in self.judge.field)
        to_beat = favourite.candidate.milliseconds if favourite else MIN_GAIN * slowest
        promise: dict[int, float] = {}
        for at, each in enumerate(able):
            if self.max_ms is None:
                chance, gain = self._chance(each), math.log(to_beat / each.candidate.milliseconds)
            elif favourite and self._can_be_bettered(favourite):
                better = favourite.drop - MIN_POINTS
                chance, gain = self.chance_below(each.drop, each.spread, better), 1
            else:
                continue
            least = WORTH_TRAINING if Rung.ONE_FOLD in each.rungs[:2] else WORTH_TRYING
            # A guess may be far off, and costs little to check.
            has_hope = chance >= HOPEFUL or each.candidate.rung == Rung.PROPOSED
            if each.rungs[1:] and has_hope and chance * gain >= least:
                trains = Rung.ALL_FOLDS in each.rungs
                work = sum(self.judge.work(each.candidate, rung, trains) for rung in each.rungs)
                promise[at] = chance * gain / math.sqrt(work)
        return [able[at] for at in sorted(promise, key=lambda at: -promise[at])]

    def _can_be_bettered(self, best: Outlook) -> bool:
        return not best.candidate.is_original and self.judge.errors(best.drop) > 1 + MIN_POINTS

    def _outlooks(self, left: float, kept: float, trains: bool) -> list[Outlook]:
        return [*filter(None, (self.outlook(x, left, kept, trains) for x in self._entrants()))]

    def _entrants(self) -> list[Candidate]:
        limit = self.max_ms or math.inf
        return [
            each
            for each in self.judge.field
            if each.backbone.may_win and not each.is_out
            if each.file or each.milliseconds <= PREDICTED_SHARE * limit
        ]

    def _chance(self, outlook: Outlook) -> float:
        """A file has been held to the budget as it was built."""
        if outlook.candidate.file:
            return 1
        return self.chance_below(outlook.bound, outlook.spread, self._allowed)

    def _holds(self, candidate: Candidate) -> bool:
        is_within = candidate.estimate and candidate.estimate.bound <= self._allowed
        return bool(self.max_ms or candidate.rung == Rung.BUILT or is_within)

    def _merit(self, candidate: Candidate) -> float:
        return candidate.drop if self.max_ms else candidate.milliseconds

    @property
    def _allowed(self) -> float:
        return allowed_in_float(self.judge.allowed)

    def _pace(self, candidate: Candidate, rung: Rung) -> float:
        """Until it is known, that of the last rung before it that is."""
        kinds = (self._kind(candidate, each) for each in reversed(Rung) if each <= rung)
        return next((self._paces[kind] for kind in kinds if kind in self._paces), self.pace)

    @staticmethod
    def _kind(candidate: Candidate, rung: Rung) -> object:
        """Those of a kind run at about one pace."""
        return type(candidate.backbone.model.network), min(rung, Rung.ONE_FOLD), rung == Rung.BUILT
