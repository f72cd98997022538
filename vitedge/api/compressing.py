"""`compress`: the main job."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from vitedge import defaults
from vitedge.api.adapting import given_model
from vitedge.api.arguments import PathLike, as_path, check_counts
from vitedge.api.job import Images, Job, Reporting, compressed_entry, folder_names, variant_name
from vitedge.api.repeating import command_line
from vitedge.demands import Demands
from vitedge.errors import InputError
from vitedge.export.artifact import open_artifact
from vitedge.files import content_key
from vitedge.heap import keep_freed_memory
from vitedge.measure.comparison import Entry
from vitedge.measure.results import Results
from vitedge.passes.shrink import Shrink
from vitedge.pipeline import build, check_recipe
from vitedge.recipe import Recipe, load_recipe
from vitedge.run_folder import RunFolder, check_out, open_run
from vitedge.sharing import SharedPasses
from vitedge.targets import Target, find_target
from vitedge.targets.bench import open_bench
from vitedge.training.task import Workspace
from vitedge.training.team import shared_with_helpers
from vitedge.version import __version__

MOST_RECIPES = 16


@shared_with_helpers
def compress(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    calibration: PathLike | None = None,
    recipe: PathLike | Sequence[PathLike] = defaults.RECIPE,
    target: str = defaults.TARGET,
    device: str | None = None,
    device_python: str | None = None,
    precision: str | None = None,
    baselines: Sequence[str] = defaults.BASELINES,
    max_drop: float | None = None,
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
    """Compress `model` by `recipe`, measure it beside the original and `baselines`, write `out`.

    `precision` is that of the original, and of whatever the recipe leaves in float. Of several
    recipes, `bundle/` gets the fastest within the budget, or the first if there is no budget.
    Without `analysis` the report has only the measurements, and without `images` none of those.
    A missed budget is no error: see `budget.met` in the results.
    """
    reporting = Reporting(command_line(compress, locals()), analysis, images)
    data, out, calibration = as_path(data), as_path(out), as_path(calibration)
    check_counts(limit=limit, threads=threads)
    demands = Demands(max_drop, max_class_drop, ok_class, max_escape)
    given = given_model(model, weights, labels, roi, resize, mean, std)
    where = find_target(target, precision)
    plans = _load_recipes([recipe] if isinstance(recipe, PathLike) else recipe, where)
    check_out(out, data, calibration)
    keep_freed_memory()
    with open_bench(where, threads, device, device_python, may_stand_in=True) as bench:
        reads_labels = any(plan.reads_labels for plan in plans)
        folders = Images(data, calibration, group_by, limit)
        job = Job.load(given, folders, demands, bench, reads_labels)
        job.check(plans, baselines)
        keys = [_build_key(job, plan) for plan in plans]
        with open_run(out, job.key(content_key(keys), reporting)) as run:
            if results := run.finished():
                return results
            original, care = job.begin(run, plans)
            made = _build_all(job, plans, keys, run)
            job.source.network.to("meta")  # frees the weights before measuring
            results = job.judge([original, *made, *job.baselines(run, care)], run, reporting)
            return run.finish(results, open_artifact(run.bundle).manifest.recipe, reporting.command)


def _load_recipes(names: Sequence[PathLike], target: Target) -> list[Recipe]:
    if not 1 <= len(names) <= MOST_RECIPES:
        raise InputError(f"That is {len(names)} recipes. Give --recipe 1 to {MOST_RECIPES} times.")
    plans: dict[str, Recipe] = {}
    for plan in map(load_recipe, names):
        check_recipe(plan, target)
        if plans.setdefault(variant_name(plan), plan) != plan:
            raise InputError(
                f"Two different recipes are named '{variant_name(plan)}'. Give one another `name`."
            )
    return list(plans.values())


def _build_all(job: Job, plans: list[Recipe], keys: list[str], run: RunFolder) -> list[Entry]:
    """The job's model is used up."""
    shared, entries = SharedPasses(plans), []
    for plan, key, name in zip(plans, keys, folder_names(plans), strict=True):
        task, folder = job.task, run.bundle
        if len(plans) > 1:
            own = Workspace(run.workspace.curves / name, run.workspace.scratch / f"recipe-{name}")
            task, folder = replace(task, workspace=own), run.variant(name)
        run.reuse_bundle(key, folder)
        model = job.source if plan is plans[-1] else copy.deepcopy(job.source)
        bundle = build(model, plan, job.split.fit, job.bench.target, folder, task, shared)
        entries.append(compressed_entry(plan, bundle, run))
    return entries


def _build_key(job: Job, plan: Recipe) -> str:
    """What decides the bundle."""
    demands, is_searched = job.task.demands, any(isinstance(s, Shrink) for s in plan.passes)
    shaping = demands if is_searched else (demands.ok_class, demands.max_escape)
    inputs = job.source.identity(), plan.record(), job.split.key(), shaping
    return content_key(__version__, inputs, job.bench.target.key())
