"""`compress`: the main job."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

from vitedge.commands.arguments import harness_for
from vitedge.commands.flow import (
    REFERENCE,
    Assignment,
    Plan,
    Request,
    Rivals,
    execute,
    load_assignment,
)
from vitedge.commands.options import (
    CompressOptions,
    DataLike,
    ModelLike,
    PathLike,
    command_line,
    takes_options,
)
from vitedge.deploy.harness import Harness
from vitedge.deploy.targets import Target, find_target
from vitedge.measure.variants import Entry
from vitedge.models.model import Model
from vitedge.passes.teach import Student
from vitedge.pipeline.build import SharedPasses, build_bundle, check_model_and_recipe
from vitedge.pipeline.recipe import Recipe, load_recipe
from vitedge.pipeline.run_folder import RunFolder, free_name
from vitedge.recipe_search.driver import race_baselines, without_shrink
from vitedge.report.shown import Results
from vitedge.report.terminal import show_results
from vitedge.runtime.manifest import content_key
from vitedge.support.messages import InputError
from vitedge.training.distributed import on_rank_zero
from vitedge.training.problem import Problem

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
    request = Request.checked(command, model, data, out, options)
    recipes = _load_recipes(request.options["recipe"], target)
    opening = harness_for(target, options, allow_accuracy_only=True)
    return execute(request, opening, partial(_plan, request, recipes))


def _plan(request: Request, recipes: list[Recipe], harness: Harness) -> Plan:
    source, assignment, _ = load_assignment(request, any(recipe.reads_labels for recipe in recipes))
    for recipe in recipes:
        check_model_and_recipe(source, recipe, harness.target)
        recipe.check_problem(source, assignment.problem(harness))
    names = [*map(variant_name, recipes), *folder_names(recipes)]
    rivals = Rivals.load(request.options["baselines"], source, assignment, harness, names)
    keys = [_build_key(source, recipe, assignment, harness) for recipe in recipes]

    def make(run: RunFolder) -> list[Entry]:
        problem, judging = assignment.problem(harness, run), max(x.judging_images for x in recipes)
        original = rivals.original(problem, run)
        if judging:
            raced = race_baselines(source, rivals.baselines, problem, harness, judging)
            rivals.baselines[:] = raced
        baselines = rivals.build(problem, run)
        made = _build_all(source, recipes, keys, problem, run, harness)
        source.network.to("meta")  # frees the weights before measuring
        return [original, *made, *baselines]

    students = [x.model for recipe in recipes for x in recipe.all_passes if isinstance(x, Student)]
    return Plan(rivals.assignment, (keys, rivals.key()), make, students)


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
    source: Model,
    recipes: list[Recipe],
    keys: list[str],
    problem: Problem,
    run: RunFolder,
    harness: Harness,
) -> list[Entry]:
    """The `source` is changed."""
    shared, entries = SharedPasses(recipes), []
    for recipe, key, name in zip(recipes, keys, folder_names(recipes), strict=True):
        own = problem.within(name) if recipes[1:] else problem
        run.reuse_bundle(folder := run.variant(name), key)
        model = source if recipe is recipes[-1] else copy.deepcopy(source)
        if not folder.exists():
            recipe = recipe.with_each_stage(partial(without_shrink, own, model, harness))
        bundle = build_bundle(own, model, recipe, folder, shared)
        entries.append(Entry(variant_name(recipe), "compressed", bundle, run.relative(folder)))
    return entries


def _build_key(source: Model, recipe: Recipe, assignment: Assignment, harness: Harness) -> str:
    """What decides the bundle's file. A search also goes by the budget and the machine."""
    limits = assignment.constraints
    inputs = source.identity(), recipe.record(), assignment.split.key()
    searched = recipe.judging_images and (limits, assignment.metric.key(), harness.conditions.key())
    return content_key(inputs, harness.target.key(), limits.reject_unknown, searched)


def variant_name(recipe: Recipe) -> str:
    return f"{REFERENCE}-compressed" if recipe.name == REFERENCE else recipe.name


def folder_names(recipes: Sequence[Recipe]) -> list[str]:
    """Under `variants/`."""
    names = [REFERENCE]
    for recipe in recipes:
        names.append(free_name(variant_name(recipe), names))
    return names[1:]


def compress_command(**given: Any) -> bool:
    return show_results(compress(**given), given["out"])
