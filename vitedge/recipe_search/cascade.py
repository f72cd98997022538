"""The strategy of `--cascade`: a quick model answers where it is sure, and passes the rest on.

It follows Wang et al. (2022), "Wisdom of Committees". Any pair is judged from the two models' own
answers, so only the pair with the least mean latency is built.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from vitedge.deploy.artifact import open_artifact
from vitedge.models.vit import ViT
from vitedge.passes.base import Pass
from vitedge.passes.quantize import Quantize
from vitedge.pipeline.build import export_bundle
from vitedge.pipeline.recipe import QuickStage
from vitedge.recipe_search.context import (
    MIN_GAIN,
    SHARE_OF_LATENCY,
    BuiltFile,
    CandidateFiles,
    Outcome,
    SearchSetup,
    median_ms,
)
from vitedge.recipe_search.estimator import AccuracyEstimator, Estimate
from vitedge.recipe_search.forms import Form, forms_of, front_forms, milder_form
from vitedge.recipe_search.students import StudentPool
from vitedge.runtime.decoding import confidence
from vitedge.support.files import discard
from vitedge.support.messages import log

SHARES_PASSED_ON = np.linspace(0.02, 0.8, 40)
# So many of the next larger shares must hold the budget too, or one could do so by chance.
CONFIRMING_SHARES = 3
# A quick stage is tried only if it takes at most this share of the best mean so far.
MAX_QUICK_SHARE = 0.7
# A last stage that is slower than the best single model by more than this cannot pay.
MAX_LAST_SLOWDOWN = 4
# Of the whole time, what is kept to build the stages.
BUILDING_SHARE = 0.05
Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Stage(Generic[Subject]):
    """`answers` are its logits for the images that judge."""

    model: Subject
    answers: Tensor
    milliseconds: float


@dataclass(frozen=True)
class Pairing(Generic[Subject]):
    quick: Stage[Subject]
    last: Stage[Subject]
    threshold: float
    passed_on: float
    answers: Tensor
    estimate: Estimate

    @property
    def mean_ms(self) -> float:
        return self.quick.milliseconds + self.passed_on * self.last.milliseconds


@dataclass(frozen=True)
class Limits:
    """`drop` is in points, and `worst_ms` is for both stages together."""

    drop: float
    worst_ms: float = math.inf


def pair(
    quick: Stage[Subject], last: Stage[Subject], estimator: AccuracyEstimator, limits: Limits
) -> Pairing[Subject] | None:
    """With the lowest threshold that is within the limits, if any is."""
    if quick.milliseconds + last.milliseconds > limits.worst_ms:
        return None
    sureness, within = confidence(quick.answers.numpy()), list[Pairing[Subject]]()
    for threshold in np.quantile(sureness, SHARES_PASSED_ON).round(6).tolist():
        is_unsure = torch.from_numpy(sureness < threshold)
        answers = last.answers.where(is_unsure[:, None], quick.answers)
        estimate, share = estimator.estimate(answers), float(is_unsure.float().mean())
        found = Pairing(quick, last, threshold, share, answers, estimate)
        holds = estimate.bound <= limits.drop and not estimator.spends_gain(answers, last.answers)
        within = [*within, found] if holds else []
        if len(within) > CONFIRMING_SHARES:
            break
    return within[0] if within else None


def search_cascade(pool: StudentPool, single: Outcome, max_ms: float | None) -> Outcome | None:
    """One that beats `single`, if there is one."""
    setup, estimator, max_drop = pool.setup, pool.own.estimator, pool.setup.constraints.max_drop
    # With no accuracy budget, it is to be as accurate as the best single model.
    drop = single.file.estimate.bound if max_drop is None else max_drop
    limits = Limits(drop, SHARE_OF_LATENCY * (max_ms or math.inf))
    if not (planned := _plan(pool, single, limits)):
        log.info("No cascade would be faster than the one model.")
        return None
    assert planned.quick.model
    quicks, form = _built(setup, planned.quick.model), planned.last.model
    files = [*quicks, *(_built(setup, form) if form else []), single.file]
    times = median_ms([each.artifact for each in files], setup.harness)
    stages = [Stage(each, each.answers, ms) for each, ms in zip(files, times, strict=True)]
    pairs = product(stages[: len(quicks)], stages[len(quicks) :])
    best = _fastest([pair(quick, last, estimator, limits) for quick, last in pairs])
    if not best or (single.file.meets_budget and MIN_GAIN * best.mean_ms > times[-1]):
        log.info("As built, the cascade does not beat the one model.")
        return None
    return replace(single, file=_assembled(setup, best), milliseconds=best.mean_ms, divergence=None)


def _plan(pool: StudentPool, single: Outcome, limits: Limits) -> Pairing[Form | None] | None:
    """A last stage with no form is the single model."""
    setup, estimator, single_ms = pool.setup, pool.own.estimator, single.milliseconds
    lasts = [Stage[Form | None](None, single.file.answers, single_ms)]
    lasts += _milder_stage(setup, single, limits)
    best: Pairing[Form | None] | None = None
    to_beat = single_ms / MIN_GAIN if single.file.meets_budget else math.inf
    for forms in _quick_forms(pool, single):
        before = math.inf
        for form in forms:
            if form.milliseconds > MAX_QUICK_SHARE * min(to_beat, single_ms):
                continue
            quick = Stage[Form | None](form, form.answers(), form.milliseconds)
            found = _fastest([pair(quick, last, estimator, limits) for last in lasts])
            # Once a smaller form passes on more than it saves, the next ones will too.
            if not found or found.mean_ms > before:
                break
            before = found.mean_ms
            log.info(
                "With %s first, %.0f%% are passed on, for a mean of %.3g ms.",
                *(form.name, 100 * found.passed_on, found.mean_ms),
            )
            if found.mean_ms < to_beat:
                best, to_beat = found, found.mean_ms
        if best and setup.time_budget.left < BUILDING_SHARE * setup.time_budget.seconds:
            break
    return best


def _quick_forms(pool: StudentPool, single: Outcome) -> Iterator[Iterable[Form]]:
    """Each series falls in size: of the students that take less work, then of its own backbone."""
    assert single.start
    manifest = single.file.artifact.manifest
    for student in pool.students:
        if (
            student.gmacs < manifest.gmacs_exported
            and student.step.sha256 != manifest.source.sha256
        ):
            yield forms_of(pool.taught(student), pool.setup)
    yield front_forms(single, pool.setup)
    yield forms_of(single.start, pool.setup)


def _milder_stage(setup: SearchSetup, single: Outcome, limits: Limits) -> list[Stage[Form | None]]:
    """The single model with fewer cuts, which leaves more of the budget to the quick stage."""
    form = milder_form(single, setup)
    if form.milliseconds > MAX_LAST_SLOWDOWN * single.milliseconds:
        return []
    answers = form.answers()
    is_within = form.start.estimator.estimate(answers).bound <= limits.drop
    return [Stage(form, answers, form.milliseconds)] if is_within else []


def _built(setup: SearchSetup, form: Form) -> list[BuiltFile]:
    """INT8 does not always pay for a network that is no plain ViT, so that is built both ways."""
    start, files = form.start, CandidateFiles(setup.context(form.start))
    last_steps = start.estimator.last_steps
    in_float: list[Pass] = [*form.cuts, *last_steps]
    recipes = [in_float]
    if "int8" in setup.harness.target.precisions and isinstance(start.model.network, ViT):
        recipes = [[*form.cuts, Quantize(mode="auto"), *last_steps]]
    elif "int8" in setup.harness.target.precisions:
        recipes.append([*in_float, Quantize()])
    return [files.build_stage(start.model, start.steps, steps) for steps in recipes]


def _assembled(setup: SearchSetup, best: Pairing[BuiltFile]) -> BuiltFile:
    quick, last, folder = best.quick.model, best.last.model, setup.scratch / "cascade"
    cascade = QuickStage(quick.recipe, best.threshold, round(best.passed_on, 4))
    recipe = replace(last.recipe, quick=cascade)
    discard(folder)
    export_bundle(setup.problem, last.model, recipe, folder, quick.model)
    return BuiltFile(open_artifact(folder), recipe, last.model, best.answers, best.estimate, True)


def _fastest(pairings: Sequence[Pairing[Subject] | None]) -> Pairing[Subject] | None:
    return min(filter(None, pairings), key=lambda each: each.mean_ms, default=None)
