"""`compress`: the main job."""

from collections.abc import Sequence

from vitedge import defaults
from vitedge.api.adapting import given_model
from vitedge.api.arguments import PathLike, as_path, check_counts
from vitedge.api.job import Images, Job, chosen_entry
from vitedge.demands import Demands
from vitedge.files import content_key
from vitedge.heap import keep_freed_memory
from vitedge.measure.results import Results
from vitedge.passes.shrink import Shrink
from vitedge.pipeline import build, check_recipe
from vitedge.recipe import Recipe, load_recipe
from vitedge.run_folder import check_out, open_run
from vitedge.targets import find_target
from vitedge.targets.bench import open_bench
from vitedge.training.team import shared_with_helpers
from vitedge.version import __version__


@shared_with_helpers
def compress(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    calibration: PathLike | None = None,
    recipe: PathLike = defaults.RECIPE,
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
) -> Results:
    """Compress `model` by `recipe`, measure it beside the original and `baselines`, write `out`.

    `precision` is that of the original, and of whatever the recipe leaves in float.
    A missed budget is no error: see `budget.met` in the results.
    """
    data, out, calibration = as_path(data), as_path(out), as_path(calibration)
    check_counts(limit=limit, threads=threads)
    demands = Demands(max_drop, max_class_drop, ok_class, max_escape)
    given = given_model(model, weights, labels, roi, resize, mean, std)
    where, plan = find_target(target, precision), load_recipe(recipe)
    check_recipe(plan, where)
    check_out(out, data, calibration)
    keep_freed_memory()
    with open_bench(where, threads, device, device_python, may_stand_in=True) as bench:
        images = Images(data, calibration, group_by, limit)
        job = Job.load(given, images, demands, bench, plan.reads_labels)
        job.check(plan, baselines)
        build_key = _build_key(job, plan)
        with open_run(out, job.key(build_key)) as run:
            if results := run.finished():
                return results
            run.reuse_bundle(build_key)
            original, care = job.begin(run, plan)
            bundle = build(job.source, plan, job.split.fit, bench.target, run.bundle, job.task)
            job.source.network.to("meta")  # frees the weights before measuring
            entries = [original, chosen_entry(plan, bundle, run), *job.baselines(run, care)]
            return run.finish(job.judge(entries), bundle.manifest.recipe)


def _build_key(job: Job, plan: Recipe) -> str:
    """What decides the bundle."""
    demands, is_searched = job.task.demands, any(isinstance(s, Shrink) for s in plan.passes)
    shaping = demands if is_searched else (demands.ok_class, demands.max_escape)
    inputs = job.source.identity(), plan.record(), job.split.key(), shaping
    return content_key(__version__, inputs, job.bench.target.key())
