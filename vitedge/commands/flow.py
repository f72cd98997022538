"""The one flow of `finetune`, `compress`, `search` and `export`, which differ only in their `Plan`.

The models are made, get their last step, and are chosen among. Only then do the scoring images
speak, and they only confirm.
"""

import ctypes
import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from vitedge.commands.assignment import Assignment, Request
from vitedge.data.roles import draw
from vitedge.deploy.bundle import renaming_students
from vitedge.deploy.harness import Harness
from vitedge.measure import recommendation
from vitedge.measure.recommendation import check_budget
from vitedge.measure.results import Choice, Results, Variant
from vitedge.measure.variants import (
    Entry,
    Measured,
    data_used,
    estimated_rows,
    measure_variants,
    timed_rows,
    validation_rows,
)
from vitedge.measure.verdict import verdict
from vitedge.models.card import public_name
from vitedge.pipeline.analysis import RunAnalyser, mistakes
from vitedge.pipeline.last_step import USUAL_IMAGES, Finished, LastStep
from vitedge.pipeline.run_folder import RunFolder, open_run
from vitedge.report import shown
from vitedge.report.run_files import finish_run
from vitedge.runtime.manifest import BUNDLE_FOLDER, content_key
from vitedge.support import defaults
from vitedge.support.constraints import Constraints
from vitedge.support.messages import encodable, log, recorded_warnings

# glibc's numbers for the two options.
TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
LARGEST_REUSED_BYTES = 2**25
MAX_IDLE_BYTES = 2**29


@dataclass(frozen=True)
class Plan:
    """`make` builds the models under `variants/`, the original first and then the run's own.

    `key` is whatever decides them, beside the assignment. `students` are named as the user gave
    them. If the first own model `is_chosen` already, no other may take `bundle/`. `annotate` may
    add to the results.
    """

    assignment: Assignment
    key: object
    make: Callable[[RunFolder], list[Entry]]
    students: Sequence[str] = ()
    is_chosen: bool = False
    annotate: Callable[[Results], None] | None = None


def execute(
    request: Request,
    opening: AbstractContextManager[Harness],
    plan_for: Callable[[Harness], Plan],
) -> shown.Results:
    """`plan_for` loads and checks all that it can, before any long work."""
    keep_freed_memory()
    with recorded_warnings() as warnings, opening as harness:
        plan = plan_for(harness)
        assignment, options = plan.assignment, request.options
        last_step = assignment.last_step(harness)
        last_step.check()
        if assignment.score:
            for line in (*assignment.split.understood, assignment.split.description):
                log.info(line)
            for warning in harness.warnings:
                log.warning(warning)
        wanted = options.get("analysis"), options["images"]
        key = content_key(plan.key, assignment.key(), harness.conditions.key(), wanted)
        with open_run(request.out, key, request.command) as run:
            if earlier := run.finished():
                return shown.shown(earlier)
            run.demote()
            finished = [_with_students(last_step.finish(each), plan) for each in plan.make(run)]
            entries = {each.entry.name: each.entry for each in finished}
            if assignment.score:
                results = _judged(request, plan, finished, last_step, run)
            else:
                results = _unmeasured(request, finished[0].entry, harness)
            chosen = entries[results.chosen].artifact
            run.promote(chosen.folder)
            results.variant(results.chosen).bundle = BUNDLE_FOLDER
            if plan.annotate:
                plan.annotate(results)
            results.verdict = verdict(results)
            results.warnings = [*map(encodable, request.inputs.warnings + warnings)]
            return finish_run(
                run, results, chosen.manifest.recipe, request.command, options["images"]
            )


def _with_students(finished: Finished, plan: Plan) -> Finished:
    """A bundle holds no path, and the run's recipe needs that of a student to be replayed."""
    paths, artifact = {public_name(name): name for name in plan.students}, finished.entry.artifact
    recipe = renaming_students(artifact.manifest.recipe, lambda name: paths.get(name, name))
    return replace(
        finished, entry=replace(finished.entry, artifact=artifact.altered(recipe=recipe))
    )


def _unmeasured(request: Request, entry: Entry, harness: Harness) -> Results:
    names = dict.fromkeys(("reference", "chosen", "recommended"), entry.name)
    return _results(request, harness, Measured(harness.conditions, [entry.unmeasured()]), **names)


def _results(request: Request, harness: Harness, measured: Measured, **fields: Any) -> Results:
    return Results(
        model=request.inputs.spec.name,
        target=harness.target.name,
        verdict="",
        variants=measured.variants,
        conditions=measured.conditions,
        **fields,
    )


def _judged(
    request: Request, plan: Plan, finished: list[Finished], last_step: LastStep, run: RunFolder
) -> Results:
    assignment, harness, options = plan.assignment, last_step.harness, request.options
    measured = measure_variants(
        [x.entry for x in finished], assignment.score, harness, assignment.metric
    )
    variants = {variant.name: variant for variant in measured.variants}
    built = {each.entry.name: each for each in finished if each.entry.name in variants}
    entries = [each.entry for each in built.values()]
    own, choice = _choose(
        plan, [*built.values()], timed_rows(entries, measured.variants), last_step
    )
    original, chosen, picked = measured.variants[0], variants[own], variants[choice.picked]
    decision, recommended = recommendation.confirm(picked, original, choice, assignment.constraints)
    budget = check_budget(chosen, assignment.constraints)
    if budget.met and decision == "ship-nothing":
        budget.met, budget.proved, budget.images_to_prove = False, False, None
    described = [chosen] if picked is chosen else [chosen, picked]
    for number, variant in enumerate(described, start=1):
        if not check_budget(variant, assignment.constraints).met:
            built[variant.name].name_forcing_defects()
        if options["images"]:
            variant.mistakes = mistakes(measured.scored[variant.name], run.path, number)
    if options.get("analysis"):
        problem = assignment.problem(harness, run)
        analyser = RunAnalyser(entries, measured, assignment.score, problem, harness, run)
        analyser.analyse(described, options["images"])
    clips = {image.clip for image in (*assignment.split.fit, *assignment.split.validation)}
    fitted = set(built[own].entry.artifact.manifest.fitted_on) - clips
    return _results(
        request,
        harness,
        measured,
        reference=original.name,
        chosen=own,
        recommended=recommended.name,
        decision=decision,
        choice=choice,
        budget=budget,
        timed_runs=None if harness.accuracy_only else defaults.TIMED_RUNS,
        data=data_used(assignment.split, assignment.score, len(fitted)),
    )


def _choose(
    plan: Plan, finished: list[Finished], timed: list[Variant], last_step: LastStep
) -> tuple[str, Choice]:
    """The name of the model for `bundle/`, and the pick. It is given no figure from scoring."""
    assignment, limits = plan.assignment, plan.assignment.constraints
    if len(finished) == 1:
        return timed[0].name, Choice(picked=timed[0].name, rows=0)
    has_budget = replace(limits, reject_unknown=None) != Constraints()
    own = [each.entry for each in finished if each.entry.role == "compressed"]
    own = own if has_budget and not plan.is_chosen else own[:1]
    rows = _rows_to_choose_by(assignment, finished, own, timed, last_step)
    recipes = [row for row in rows if row.name in {entry.name for entry in own}]
    chosen = recommendation.pick_recipe(recipes, limits) if recipes[1:] else recipes[0]
    if chosen.accuracy is None:
        picked = recommendation.against_original(chosen, rows[0], limits)
        return chosen.name, Choice(picked=picked.name)
    choice = recommendation.pick(rows, chosen, limits)
    baseline = recommendation.best_baseline(rows, limits)
    choice.baseline = baseline.name if baseline else None
    choice.is_sure &= all(
        last_step.is_new_to(each.entry.artifact.manifest) for each in finished[:2]
    )
    return chosen.name, choice


def _rows_to_choose_by(
    assignment: Assignment,
    finished: list[Finished],
    own: list[Entry],
    timed: list[Variant],
    last_step: LastStep,
) -> list[Variant]:
    """The original's comes first. With nothing to choose, or to choose on, they have only times."""
    original, *others = (each.entry for each in finished)
    images, harness, rows = last_step.images, last_step.harness, {x.name: x for x in timed}
    tallies = {each.entry.name: each.tallies for each in finished if each.tallies}
    rivals = [
        entry
        for entry in others
        if entry.scored and not entry.artifact.manifest.history.learned_among(images)
    ]
    if images and (rivals[1:] or tallies):
        entries = [original, *(each for each in others if each in own or each in rivals)]
        return validation_rows(entries, rows, tallies, images, harness, assignment.metric)
    if own[1:]:
        fitted = {digest for entry in own for digest in entry.artifact.manifest.fitted_on}
        pool = sorted(draw(assignment.split.fit, None), key=lambda image: image.digest in fitted)
        return estimated_rows([original, *own], rows, pool[:USUAL_IMAGES], harness)
    return [rows[original.name], rows[own[0].name]]


def keep_freed_memory() -> None:
    """glibc hands each one back to the system, and then has to fault every page in again.

    On a CPU that is a quarter of a ViT's time, and half of a CNN's.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, LARGEST_REUSED_BYTES)
        ctypes.CDLL(None).mallopt(TRIM_THRESHOLD, MAX_IDLE_BYTES)
