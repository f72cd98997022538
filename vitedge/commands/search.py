"""`search`: the recipe that suits a budget, found and measured."""

import math
from functools import partial
from typing import Any, Unpack

from vitedge.commands.arguments import harness_for
from vitedge.commands.flow import Assignment, Plan, Request, Rivals, execute, load_assignment
from vitedge.commands.options import (
    DataLike,
    ModelLike,
    PathLike,
    SearchOptions,
    command_line,
    takes_options,
)
from vitedge.data.folders import check_readable
from vitedge.deploy.artifact import open_artifact
from vitedge.deploy.harness import Harness
from vitedge.deploy.targets import find_target
from vitedge.measure import results as stored
from vitedge.measure.scoring import tallies_of
from vitedge.measure.variants import Entry
from vitedge.passes.teach import JUDGING_IMAGES
from vitedge.pipeline.analysis import analysis_cost
from vitedge.pipeline.run_folder import RunFolder
from vitedge.recipe_search.context import NAME, SearchSetup, TimeBudget, can_refit
from vitedge.recipe_search.driver import (
    Found,
    check_searchable,
    find_winner,
    warn_if_too_few_score,
    warn_if_too_little_time,
)
from vitedge.recipe_search.students import check_students, load_students
from vitedge.report.shown import Results
from vitedge.report.terminal import show_results
from vitedge.runtime.manifest import content_key
from vitedge.support.constraints import Constraints
from vitedge.support.files import discard
from vitedge.support.messages import InputError, log
from vitedge.training.distributed import on_rank_zero
from vitedge.training.settings import Finetuning
from vitedge.training.supervised import probe

# The row of the best single model, where a cascade wins.
SINGLE = f"{NAME}-single"


@on_rank_zero
@takes_options
def search(
    model: ModelLike, data: DataLike, out: PathLike, **options: Unpack[SearchOptions]
) -> Results:
    """Find the fastest model within `max_drop` points, or the best within `max_latency` ms.

    A model that lacks the classes in `data` is first given a head for them. `students` are other,
    smaller models that may win in its place: "auto", "none", or names to add. With `cascade`, a
    quick model that passes its unsure images on may win, and `max_latency` bounds its worst case.
    `time_budget` is in minutes, for the whole call. A missed budget is no error: see `budget.met`.
    """
    command = command_line("search", search, model, {"data": data, "out": out, **options})
    target = find_target(options["target"], options["precision"])
    request = Request.checked(command, model, data, out, options)
    _check_budgets(request.limits, options["time_budget"], options["cascade"])
    given = options["students"]
    wanted = list(map(str, [given] if isinstance(given, PathLike) else given))
    check_students(wanted)
    plan_for = partial(_plan, request, wanted, TimeBudget(60.0 * options["time_budget"]))
    return execute(request, harness_for(target, options), plan_for)


def _plan(request: Request, wanted: list[str], time_budget: TimeBudget, harness: Harness) -> Plan:
    options, cascade = request.options, request.options["cascade"]
    source, assignment, lacked_classes = load_assignment(
        request, reads_labels=False, may_teach=True
    )
    check_searchable(source)
    if cascade:
        source.card.require("confidence", "--cascade")
    by_labels = can_refit(source, assignment.problem(harness))
    if by_labels:
        check_readable(assignment.split.labelled, source.card.preprocessing)
    warn_if_too_few_score(len(assignment.score), assignment.constraints)
    students = load_students(wanted, source, harness.target)
    rivals = Rivals.load(options["baselines"], source, assignment, harness, [NAME, SINGLE])
    assignment, records = rivals.assignment, list[stored.SearchRecord]()
    key = content_key(source.identity(), assignment.split.key(), assignment.metric.key())

    def make(run: RunFolder) -> list[Entry]:
        problem, scratch = assignment.problem(harness, run), run.workspace.scratch / "candidates"
        setup = SearchSetup(source, problem, harness, time_budget, scratch, key)
        validation = assignment.last_step(harness).images
        time_budget.scoring = len(assignment.score) + len(validation)
        after = analysis_cost(source, len(assignment.score)) if options["analysis"] else 0
        if lacked_classes:
            probe(source, problem, Finetuning())
        warn_if_too_little_time(setup, after)
        # What takes a fixed time is done first, so that the search knows what is left.
        built = rivals.build(problem, run, JUDGING_IMAGES if by_labels else 0)
        original, *baselines = (_measured_early(each, assignment, harness) for each in built)
        found = find_winner(setup, students, cascade, after, run.path)
        source.network.to("meta")  # frees the weights before measuring
        records.append(found.record)
        return [original, *_entries(found, run), *baselines]

    def annotate(results: stored.Results) -> None:
        results.search = record = records[0]
        record.seconds, record.fitted_head = time_budget.spent, lacked_classes
        if time_budget.spent > time_budget.seconds:
            log.warning(_overran(time_budget))

    tried = cascade, [each.step.sha256 for each in students], time_budget.seconds
    names = [each.step.model for each in students]
    whole_key = NAME, rivals.key(), harness.target.key(), tried
    return Plan(assignment, whole_key, make, names, is_chosen=True, annotate=annotate)


def _measured_early(entry: Entry, assignment: Assignment, harness: Harness) -> Entry:
    """Its answers go into the cache, where the flow finds them."""
    last_step = assignment.last_step(harness)
    finished = last_step.finish(entry)
    if entry.scored and not entry.float_twin:
        harness.prepare(entry.name, artifact := finished.entry.artifact)
        tallies_of(entry.name, artifact, assignment.score, harness)
        if last_step.images and not finished.tallies:
            tallies_of(entry.name, artifact, last_step.images, harness, "Validating")
    return finished.entry


def _entries(found: Found, run: RunFolder) -> list[Entry]:
    """The winner first."""
    entries = []
    for name, bundle in ((NAME, found.winner), (SINGLE, found.single)):
        if bundle:
            discard(folder := run.variant(name))
            bundle.rename(folder)
            entries.append(Entry(name, "compressed", open_artifact(folder), run.relative(folder)))
    return entries


def _check_budgets(constraints: Constraints, minutes: float, cascade: bool) -> None:
    if constraints.max_drop is None and constraints.max_latency is None:
        raise InputError("A search needs a budget. Give --max-drop POINTS or --max-latency MS.")
    if constraints.max_drop is not None and constraints.max_latency is not None and not cascade:
        raise InputError(
            "--max-drop asks for the fastest model, and --max-latency for the most accurate. "
            "Give one; the results show both figures."
        )
    if not 0 < minutes < math.inf:
        raise InputError(f"--time-budget is {minutes:g}. Give minutes above 0, such as 30.")


def _overran(budget: TimeBudget) -> str:
    return (
        f"This took {budget.spent / 60:.1f} minutes, against a --time-budget of "
        f"{budget.seconds / 60:g}. Scoring and the least search cannot be cut short. Give more "
        "time, a --limit, or --baseline none."
    )


def search_command(**given: Any) -> bool:
    return show_results(search(**given), given["out"])
