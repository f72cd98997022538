"""`compress`: the main job."""

import copy
from collections.abc import Sequence
from typing import Unpack

from vitedge.api.shared.arguments import harness_for
from vitedge.api.shared.flags import command_line, takes_options
from vitedge.api.shared.job import REFERENCE, Job, Request
from vitedge.api.shared.options import CompressOptions, DataLike, ModelLike, PathLike
from vitedge.export.artifact import open_artifact
from vitedge.measure.variants import Entry
from vitedge.pipeline.recipe import Recipe, load_recipe
from vitedge.pipeline.run_folder import KEY_VERSION, RunFolder, free_name, open_run
from vitedge.pipeline.shared_passes import SharedPasses
from vitedge.report.run_files import finish_run
from vitedge.report.shown import Results, shown
from vitedge.runtime.hashing import content_key
from vitedge.support.errors import InputError
from vitedge.targets import Target
from vitedge.training.distributed import on_rank_zero

MAX_RECIPES = 16


@on_rank_zero
@takes_options
def compress(
    model: ModelLike, data: DataLike, out: PathLike, **options: Unpack[CompressOptions]
) -> Results:
    """Compress `model` by `recipe`, measure it beside the original and `baselines`, write `out`.

    `precision` is that of the original, and of whatever the recipe leaves in float. Of several
    recipes, `bundle/` gets the fastest within the budget, or the first if there is no budget.
    Without `analysis` the report has only the measurements, and without `images` none of those.
    A missed budget is no error: see `budget.met` in the results.
    """
    command = command_line("compress", compress, model, {"data": data, "out": out, **options})
    request, names = Request.checked(model, data, out, options, command), options["recipe"]
    recipes = _load_recipes([names] if isinstance(names, PathLike) else names, request.target)
    with harness_for(request.target, options, allow_accuracy_only=True) as harness:
        reads_labels = any(recipe.reads_labels for recipe in recipes)
        job = Job.load(request, harness, reads_labels)
        job.check([*map(variant_name, recipes), *folder_names(recipes)], reads_labels, recipes)
        keys = [_build_key(job, recipe) for recipe in recipes]
        with open_run(request.out, job.key(content_key(keys)), command) as run:
            if earlier := run.finished():
                return shown(earlier)
            original = job.begin(run, max(recipe.judging_images for recipe in recipes))
            made = _build_all(job, recipes, keys, run)
            job.source.network.to("meta")  # frees the weights before measuring
            results = job.measure([original, *made, *job.build_baselines(run)], run)
            return finish_run(run, results, open_artifact(run.bundle).manifest.recipe, command)


def _load_recipes(names: Sequence[PathLike], target: Target) -> list[Recipe]:
    if not 1 <= len(names) <= MAX_RECIPES:
        raise InputError(f"That is {len(names)} recipes. Give --recipe 1 to {MAX_RECIPES} times.")
    recipes: dict[str, Recipe] = {}
    for recipe in map(load_recipe, names):
        recipe.check_target(target)
        if recipes.setdefault(name := variant_name(recipe), recipe) != recipe:
            raise InputError(f"Two different recipes are named '{name}'. Give one another `name`.")
    return list(recipes.values())


def _build_all(job: Job, recipes: list[Recipe], keys: list[str], run: RunFolder) -> list[Entry]:
    """The job's model is used up."""
    shared, entries = SharedPasses(recipes), []
    for recipe, key, name in zip(recipes, keys, folder_names(recipes), strict=True):
        pipeline, folder = job.pipeline, run.bundle
        if len(recipes) > 1:
            pipeline = pipeline.with_workspace(run.workspace.within(name))
            folder = run.variant(name)
        run.reuse_bundle(folder, key, recipe.judging_images and job.harness.conditions.key())
        model = job.source if recipe is recipes[-1] else copy.deepcopy(job.source)
        bundle = pipeline.build(model, recipe, folder, shared)
        entries.append(Entry(variant_name(recipe), "compressed", bundle, run.relative(folder)))
    return entries


def _build_key(job: Job, recipe: Recipe) -> str:
    """What decides the bundle, but for the machine that a search times."""
    wanted = job.constraints
    limits = wanted.key() if recipe.judging_images else (wanted.ok_class, wanted.max_escape)
    inputs = job.source.identity(), recipe.record(), job.split.key(), limits
    metric = job.pipeline.task.metric.key() if recipe.judging_images else []
    unknown = [wanted.reject_unknown] if wanted.reject_unknown else []
    return content_key(KEY_VERSION, inputs, job.harness.target.key(), *metric, *unknown)


def variant_name(recipe: Recipe) -> str:
    return f"{REFERENCE}-compressed" if recipe.name == REFERENCE else recipe.name


def folder_names(recipes: Sequence[Recipe]) -> list[str]:
    """Under `variants/`, for when there are several."""
    names = [REFERENCE]
    for recipe in recipes:
        names.append(free_name(variant_name(recipe), names))
    return names[1:]
