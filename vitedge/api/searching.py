"""`search`: the recipe that suits a budget, found and measured."""

import math
from collections.abc import Sequence

from vitedge import defaults
from vitedge.analysis.explaining import analysis_cost
from vitedge.api.adapting import given_model
from vitedge.api.arguments import PathLike, as_path, check_counts
from vitedge.api.job import Images, Job, Reporting, compressed_entry
from vitedge.api.repeating import command_line
from vitedge.demands import Demands
from vitedge.errors import InputError
from vitedge.export.artifact import open_artifact
from vitedge.files import content_key
from vitedge.heap import keep_freed_memory
from vitedge.measure.results import Results
from vitedge.measure.scoring import answers_of
from vitedge.passes.shrink import Shrink
from vitedge.recipe import Recipe
from vitedge.run_folder import check_out, open_run
from vitedge.searching.clock import Clock
from vitedge.searching.course import check_searchable, find_winner, too_few_to_score
from vitedge.searching.setting import NAME
from vitedge.searching.start import can_refit
from vitedge.targets import find_target
from vitedge.targets.bench import open_bench
from vitedge.training.team import shared_with_helpers
from vitedge.version import __version__


@shared_with_helpers
def search(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    max_drop: float | None = None,
    max_latency: float | None = None,
    time_budget: float = defaults.SEARCH_MINUTES,
    calibration: PathLike | None = None,
    target: str = defaults.TARGET,
    device: str | None = None,
    device_python: str | None = None,
    precision: str | None = None,
    baselines: Sequence[str] = defaults.BASELINES,
    max_class_drop: float | None = None,
    ok_class: str | None = None,
    max_escape: float | None = None,
    group_by: str | None = None,
    limit: int | None = None,
    threads: int | None = None,
    weights: PathLike | None = None,
    labels: PathLike | None = None,
    roi: Sequence[float] | None = None,
    resize: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    analysis: bool = True,
    images: bool = True,
) -> Results:
    """Find the fastest model within `max_drop` points, or the best within `max_latency` ms.

    `time_budget` is in minutes, for the whole call. A missed budget is no error: see `budget.met`.
    """
    reporting = Reporting(command_line(search, locals()), analysis, images)
    data, out, calibration = as_path(data), as_path(out), as_path(calibration)
    check_counts(limit=limit, threads=threads)
    demands = Demands(max_drop, max_class_drop, ok_class, max_escape, max_latency)
    _check_budgets(demands, time_budget)
    clock = Clock(60.0 * time_budget)
    given = given_model(model, weights, labels, roi, resize, mean, std)
    where = find_target(target, precision)
    check_out(out, data, calibration)
    keep_freed_memory()
    with open_bench(where, threads, device, device_python) as bench:
        job = Job.load(given, Images(data, calibration, group_by, limit), demands, bench, False)
        check_searchable(job.source)
        # Baselines get the care that `shrink` gives them, as the search starts as it does.
        plan = Recipe(NAME, (Shrink(),) * can_refit(job.source, job.task))
        job.warnings += too_few_to_score(len(job.score), demands)
        job.check([plan], baselines)
        key = content_key(job.source.identity(), job.split.key())
        build_key = content_key(NAME, __version__, key, bench.target.key(), float(time_budget))
        with open_run(out, job.key(build_key, reporting)) as run:
            if results := run.finished():
                return results
            # What takes a fixed time is done first, so that the search knows what is left.
            original, care = job.begin(run, [plan])
            rivals = job.baselines(run, care)
            for entry in (original, *rivals):
                if entry.scored and not entry.float_twin:
                    bench.prepare(entry.name, entry.artifact)
                    answers_of(entry.name, entry.artifact, job.score, bench)
            clock.scoring = len(job.score)
            after = analysis * analysis_cost(job.source, len(job.score))
            winner, record, warnings = find_winner(
                job.source, job.split.fit, job.task, bench, run, clock, after, key
            )
            job.source.network.to("meta")  # frees the weights before measuring
            run.promote(winner)
            job.warnings += warnings
            bundle = open_artifact(run.bundle)
            results = job.judge(
                [original, compressed_entry(plan, bundle, run), *rivals], run, reporting
            )
            results.search = record.model_copy(update={"seconds": clock.spent})
            if clock.spent > clock.seconds:
                results.warnings.append(_overran(clock))
            return run.finish(results, bundle.manifest.recipe, reporting.command)


def _check_budgets(demands: Demands, minutes: float) -> None:
    if demands.max_drop is None and demands.max_latency is None:
        raise InputError("A search needs a budget. Give --max-drop POINTS or --max-latency MS.")
    if demands.max_drop is not None and demands.max_latency is not None:
        raise InputError(
            "--max-drop asks for the fastest model, and --max-latency for the most accurate. "
            "Give one; the results show both figures."
        )
    if not 0 < minutes < math.inf:
        raise InputError(f"--time-budget is {minutes:g}. Give minutes above 0, such as 30.")


def _overran(clock: Clock) -> str:
    return (
        f"This took {clock.spent / 60:.1f} minutes, against a --time-budget of "
        f"{clock.seconds / 60:g}. Scoring and the least search cannot be cut short. Give more "
        "time, a --limit, or --baseline none."
    )
