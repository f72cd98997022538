"""`--cascade`: a quick model answers where it is sure, and passes the rest on.

It follows Wang et al. (2022), "Wisdom of Committees". Both stages are candidates of the race.
Any pair is judged from their own answers, so only the one with the least mean latency is built.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from vitedge.pipeline.recipe import QuickStage
from vitedge.recipe_search.estimator import Estimator
from vitedge.recipe_search.judge import Judge
from vitedge.recipe_search.race import MEASURED_SHARE, MIN_GAIN, TRAINING, Candidate, Race, Rung
from vitedge.runtime.decoding import confidence
from vitedge.support.constraints import Constraints
from vitedge.support.messages import log

SHARES_PASSED_ON = np.linspace(0.02, 0.8, 40)
# So many of the next larger shares must hold the budget too, or one could do so by chance.
CONFIRMING_SHARES = 3
# With labels, the share of the budget that a quick stage may cost. The last stage was chosen for
# how well it did on these images, so the room that it seems to leave is partly luck.
QUICK_STAGE_SHARE = 1 / 3
# The best candidate within each of these shares of the single model's time is tried as a stage.
QUICK_SHARES, LAST_SHARES = (0.3, 0.18, 0.45, 0.1), (1.6,)
# A stage that loses more points would have to pass on nearly every image.
MAX_STAGE_DROP = 40


@dataclass(frozen=True)
class Pairing:
    quick: Candidate
    last: Candidate
    threshold: float
    passed_on: float

    @property
    def mean_ms(self) -> float:
        return self.quick.milliseconds + self.passed_on * self.last.milliseconds

    def answers(self, rows: int | None = None) -> Tensor:
        assert self.quick.answers is not None and self.last.answers is not None
        quick, last = self.quick.answers[:rows], self.last.answers[:rows]
        return last.where(
            torch.from_numpy(confidence(quick.numpy()) < self.threshold)[:, None], quick
        )


def pair(quick: Candidate, last: Candidate, estimate: Estimator, allowed: float) -> Pairing | None:
    """With the lowest threshold that loses no more than is `allowed`, if any does."""
    assert quick.answers is not None and last.answers is not None
    rows, within = range(estimate.judging), list[Pairing]()
    sureness = confidence(quick.answers[rows].numpy())
    # Without labels, each changed answer counts against it, which is caution enough.
    own = allowed * (1 if estimate.truth is None else QUICK_STAGE_SHARE)
    limits = (None, allowed), (last.answers[rows], own)
    for threshold in np.quantile(sureness, SHARES_PASSED_ON).round(6).tolist():
        found = Pairing(quick, last, threshold, float((sureness < threshold).mean()))
        answers = found.answers(len(rows))
        holds = all(estimate(answers, rows, against).bound <= most for against, most in limits)
        if len(within := [*within, found] if holds else []) > CONFIRMING_SHARES:
            break
    return within[0] if within else None


def search_cascade(
    race: Race, judge: Judge, single: Candidate, limits: Constraints
) -> Candidate | None:
    """One that beats `single`, if any does. With no accuracy budget, it is to be as accurate."""
    assert single.estimate
    allowed = single.estimate.bound if limits.max_drop is None else limits.max_drop
    worst_ms = MEASURED_SHARE * (limits.max_latency or math.inf)

    def fastest(quicks: Sequence[Candidate], lasts: Sequence[Candidate]) -> Pairing | None:
        able = (
            x for x in product(quicks, lasts) if x[0].milliseconds + x[1].milliseconds <= worst_ms
        )
        pairings = filter(None, (pair(*each, judge.estimate, allowed) for each in able))
        return min(pairings, key=lambda each: each.mean_ms, default=None)

    quicks = _judged(race, [share * single.milliseconds for share in QUICK_SHARES])
    lasts = [single, *_judged(race, [share * single.milliseconds for share in LAST_SHARES])]
    best = fastest(quicks, [*dict.fromkeys(lasts)])
    quick = best.quick if best else next(iter(quicks), single)
    if race.may_train(quick) and quick is not single and _affordable(race, quick, TRAINING):
        for rung in TRAINING:
            race.advance(quick, rung)
        quicks += filter(None, [quick.untrained])
        best = fastest(quicks, lasts)
    if not best or MIN_GAIN * best.mean_ms > single.milliseconds:
        return None
    facts = best.quick.name, 100 * best.passed_on, best.last.name, best.mean_ms
    log.info("With %s first, %.0f%% go on to %s, for a mean of about %.3g ms.", *facts)
    for stage in (each for each in (best.quick, best.last) if not each.file):
        if form := _affordable(race, stage, []):
            stage.is_float = form.is_float
            judge.build(stage, must_hold=False)
    if not best.quick.file:
        log.info("No time is left to build that cascade.")
        return None
    best = fastest([best.quick], [x for x in lasts if x.file])
    if not (built := _built(judge, best, single, worst_ms) if best else None):
        log.info("As built, the cascade does not beat the one model.")
    return built


def _built(judge: Judge, best: Pairing, single: Candidate, worst_ms: float) -> Candidate | None:
    """It is timed whole, as going from stage to stage can cost a tiny model all that it gains."""
    first, last, answers = best.quick.file, best.last.file, best.answers()
    assert first and last and single.file
    quick_stage = QuickStage(first.recipe, best.threshold, round(best.passed_on, 4))
    file = judge.export(last.model, replace(last.recipe, quick=quick_stage), first.model)
    worst, of_last, alone = judge.timer.of_files([x.artifact for x in (file, last, single.file)])
    share = (worst - (1 - best.passed_on) * of_last) / alone
    if MIN_GAIN * share > 1 or worst > worst_ms or not judge.is_confirmed(answers):
        return None
    estimate, mean_ms = judge.estimate(answers, range(len(answers))), share * single.milliseconds
    return replace(single, milliseconds=mean_ms, divergence=None, estimate=estimate, file=file)


def _judged(race: Race, limits: Sequence[float]) -> list[Candidate]:
    """The most accurate within each limit of milliseconds, if there is time to judge it."""
    found = []
    for limit in limits:
        able = [
            x
            for x in race.judge.field
            if x.milliseconds <= limit and x.backbone.may_win and not x.is_out
        ]
        while able and (best := min(able, key=lambda x: x.drop)).drop <= MAX_STAGE_DROP:
            if best.is_judged or not _affordable(race, best, [rung := Rung(best.rung + 1)]):
                found += [best] if best.is_judged else []
                break
            race.advance(best, rung)
    return [*dict.fromkeys(found)]


def _affordable(race: Race, stage: Candidate, rungs: Sequence[Rung]) -> Candidate | None:
    """The form that has time for those rungs and a build. A CNN gains little from INT8."""
    forms = [stage] if stage.backbone.is_vit else [stage, replace(stage, is_float=True)]
    able = (x for x in forms if race.seconds(x, [*rungs, Rung.BUILT]) < race.deadline.left)
    return next(able, None)
