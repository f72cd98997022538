"""`compress`: the main job."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Unpack

from vitedge.api.shared.arguments import harness_for
from vitedge.api.shared.flags import command_line, takes_options
from vitedge.api.shared.flow import Plan, execute
from vitedge.api.shared.options import CompressOptions, DataLike, ModelLike, PathLike
from vitedge.api.shared.problem import Problem, Request, load_problem
from vitedge.api.shared.rivals import REFERENCE, Rivals
from vitedge.measure.variants import Entry
from vitedge.models.model import Model
from vitedge.passes.student import Student
from vitedge.pipeline.build import Pipeline, check_model_and_recipe
from vitedge.pipeline.recipe import Recipe, load_recipe
from vitedge.pipeline.run_folder import RunFolder, free_name
from vitedge.pipeline.shared_passes import SharedPasses
from vitedge.report.shown import Results
from vitedge.runtime.hashing import content_key
from vitedge.support.errors import InputError
from vitedge.targets import Target, find_target
from vitedge.targets.harness import Harness
from vitedge.training.distributed import on_rank_zero

MAX_RECIPES = 16


@on_rank_zero
@takes_options
def compress(
    model: ModelLike, data: DataLike, out: PathLike, **options: Unpack[CompressOptions]
) -> Results:
    """Compress `model` by `recipe`, measure it beside the original and `baselines`, write `out`.

    `precision` is that of the original, and of whatever the recipe leaves in float. Of several
    recipes, `bundle/` gets the fastest within the budget on validation, or with no budget the
    first. Without `analysis` the report has only the measurements, and without `images` no picture.
    A missed budget is no error: see `budget.met` in the results.
    """
    command = command_line("compress", compress, model, {"data": data, "out": out, **options})
    target = find_target(options["target"], options["precision"])
    request, names = Request.checked(command, model, data, out, options), options["recipe"]
    recipes = _load_recipes([names] if isinstance(names, PathLike) else names, target)
    opening = harness_for(target, options, allow_accuracy_only=True)
    return execute(request, opening, partial(_plan, request, recipes))


def _plan(request: Request, recipes: list[Recipe], harness: Harness) -> Plan:
    source, problem, _ = load_problem(request, any(recipe.reads_labels for recipe in recipes))
    for recipe in recipes:
        check_model_and_recipe(source, recipe, harness.target)
        problem.pipeline(harness).check_task(source, recipe)
    names = [*map(variant_name, recipes), *folder_names(recipes)]
    rivals = Rivals.load(request.options["baselines"], source, problem, harness, names)
    keys = [_build_key(source, recipe, problem, harness) for recipe in recipes]

    def make(run: RunFolder) -> list[Entry]:
        pipeline, judging = problem.pipeline(harness, run), max(x.judging_images for x in recipes)
        original, *baselines = rivals.build(pipeline, run, judging)
        made = _build_all(source, recipes, keys, pipeline, run)
        source.network.to("meta")  # frees the weights before measuring
        return [original, *made, *baselines]

    students = [x.model for recipe in recipes for x in recipe.all_passes if isinstance(x, Student)]
    return Plan(rivals.problem, (keys, rivals.key()), make, students)


def _load_recipes(names: Sequence[PathLike], target: Target) -> list[Recipe]:
    if not 1 <= len(names) <= MAX_RECIPES:
        raise InputError(f"That is {len(names)} recipes. Give --recipe 1 to {MAX_RECIPES} times.")
    recipes: dict[str, Recipe] = {}
    for recipe in map(load_recipe, names):
        recipe.check_target(target)
        if recipes.setdefault(name := variant_name(recipe), recipe) != recipe:
            raise InputError(f"Two different recipes are named '{name}'. Give one another `name`.")
    return list(recipes.values())


def _build_all(
    source: Model, recipes: list[Recipe], keys: list[str], pipeline: Pipeline, run: RunFolder
) -> list[Entry]:
    """The `source` is changed."""
    shared, entries = SharedPasses(recipes), []
    for recipe, key, name in zip(recipes, keys, folder_names(recipes), strict=True):
        own = pipeline.with_workspace(run.workspace.within(name)) if recipes[1:] else pipeline
        run.reuse_bundle(folder := run.variant(name), key)
        model = source if recipe is recipes[-1] else copy.deepcopy(source)
        bundle = own.build(model, recipe, folder, shared)
        entries.append(Entry(variant_name(recipe), "compressed", bundle, run.relative(folder)))
    return entries


def _build_key(source: Model, recipe: Recipe, problem: Problem, harness: Harness) -> str:
    """What decides the bundle's file. A search also goes by the budget and the machine."""
    limits, inputs = problem.constraints, (source.identity(), recipe.record(), problem.split.key())
    searched = recipe.judging_images and (limits, problem.metric.key(), harness.conditions.key())
    return content_key(inputs, harness.target.key(), limits.reject_unknown, searched)


def variant_name(recipe: Recipe) -> str:
    return f"{REFERENCE}-compressed" if recipe.name == REFERENCE else recipe.name


def folder_names(recipes: Sequence[Recipe]) -> list[str]:
    """Under `variants/`."""
    names = [REFERENCE]
    for recipe in recipes:
        names.append(free_name(variant_name(recipe), names))
    return names[1:]
