"""`search`: the recipe that suits a budget, found and measured."""

import math
from typing import Unpack

from vitedge.analysis.run import analysis_cost
from vitedge.api.shared.arguments import harness_for
from vitedge.api.shared.flags import command_line, takes_options
from vitedge.api.shared.job import Job, Request
from vitedge.api.shared.options import DataLike, ModelLike, PathLike, SearchOptions
from vitedge.export.artifact import open_artifact
from vitedge.measure.scoring import answers_of
from vitedge.measure.variants import Entry
from vitedge.passes.shrink import JUDGING_IMAGES
from vitedge.pipeline.run_folder import KEY_VERSION, RunFolder, open_run
from vitedge.recipe_search.context import NAME, SearchSetup, can_refit
from vitedge.recipe_search.driver import Found, check_searchable, find_winner, warn_if_too_few_score
from vitedge.recipe_search.students import check_students, load_students
from vitedge.recipe_search.time_budget import TimeBudget
from vitedge.report.run_files import finish_run
from vitedge.report.shown import Results, shown
from vitedge.runtime.hashing import content_key
from vitedge.runtime.manifest import BUNDLE_FOLDER
from vitedge.support.constraints import Constraints
from vitedge.support.errors import InputError
from vitedge.support.files import discard
from vitedge.training.distributed import on_rank_zero
from vitedge.training.threshold import check_new_gate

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
    request = Request.checked(model, data, out, options, command)
    cascade = options["cascade"]
    _check_budgets(request.constraints, options["time_budget"], cascade)
    given = options["students"]
    wanted = list(map(str, [given] if isinstance(given, PathLike) else given))
    check_students(wanted)
    time_budget = TimeBudget(60.0 * options["time_budget"])
    with harness_for(request.target, options) as harness:
        job = Job.load(request, harness, needs_labels=False, may_teach=True)
        check_searchable(job.source)
        by_labels = can_refit(job.source, job.pipeline.task)
        warn_if_too_few_score(len(job.score), request.constraints)
        students, skipped = load_students(wanted, job.source, harness.target)
        job.warnings += skipped
        if cascade:
            job.source.card.require_one_class("--cascade")
            check_new_gate(job.source.card, job.constraints, "A cascade")
        job.check([NAME, SINGLE], by_labels)
        key = content_key(job.source.identity(), job.split.key(), *job.pipeline.task.metric.key())
        tried = cascade, [each.step.sha256 for each in students]
        inputs = key, harness.target.key(), float(options["time_budget"]), tried
        run_key = job.key(content_key(NAME, KEY_VERSION, *inputs))
        with open_run(request.out, run_key, command) as run:
            if earlier := run.finished():
                return shown(earlier)
            # What takes a fixed time is done first, so that the search knows what is left.
            original = job.begin(run, JUDGING_IMAGES if by_labels else 0)
            baselines = job.build_baselines(run)
            for entry in (original, *baselines):
                if entry.scored and not entry.float_twin:
                    harness.prepare(entry.name, entry.artifact)
                    answers_of(entry.name, entry.artifact, job.score, harness)
            time_budget.scoring = len(job.score)
            after = analysis_cost(job.source, len(job.score)) if options["analysis"] else 0
            scratch = run.workspace.scratch / "candidates"
            setup = SearchSetup(job.source, job.pipeline, harness, time_budget, scratch, key)
            found = find_winner(setup, students, cascade, after, run.path)
            job.source.network.to("meta")  # frees the weights before measuring
            job.warnings += found.warnings
            made = _entries(found, run)
            results = job.measure([original, *made, *baselines], run, is_chosen=True)
            found.record.seconds, found.record.fitted_head = time_budget.spent, job.lacked_classes
            results.search = found.record
            if time_budget.spent > time_budget.seconds:
                results.warnings.append(_overran(time_budget))
            return finish_run(run, results, made[0].artifact.manifest.recipe, command)


def _entries(found: Found, run: RunFolder) -> list[Entry]:
    """The winner first."""
    run.promote(found.winner)
    entries = [Entry(NAME, "compressed", open_artifact(run.bundle), BUNDLE_FOLDER)]
    if found.single:
        discard(folder := run.variant(SINGLE))
        found.single.rename(folder)
        entries.append(Entry(SINGLE, "compressed", open_artifact(folder), run.relative(folder)))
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
