"""Running a recipe on a model, and writing the result as a bundle."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from vitedge.data.roles import draw
from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.deploy.bundle import write_bundle, write_foreign_bundle
from vitedge.deploy.onnx_file import CHECK_IMAGES
from vitedge.deploy.targets import Target
from vitedge.models.foreign import ForeignModel
from vitedge.models.model import Model
from vitedge.passes.base import Context, Pass
from vitedge.passes.calibration import Calibration, CalibrationImages
from vitedge.passes.teach import MAX_UNLABELLED
from vitedge.pipeline.recipe import Recipe
from vitedge.runtime.manifest import QUICK_FOLDER, content_key
from vitedge.support.messages import InputError, log
from vitedge.training.distillation import Teacher
from vitedge.training.distributed import FastProducts
from vitedge.training.features import answers_of
from vitedge.training.problem import Problem


class SharedPasses:
    """All of the recipes must start from the same model, and have the same problem."""

    def __init__(self, recipes: Sequence[Recipe] = ()) -> None:
        self._wanted = Counter(
            _key(recipe.passes[: index + 1], recipe.calibration)
            for recipe in recipes
            for index in range(len(recipe.passes))
        )
        self._kept: dict[str, tuple[Model, list[Pass], set[str]]] = {}

    def apply(self, passes: Sequence[Pass], model: Model, context: Context) -> list[Pass]:
        """Apply the last of `passes` to a model that has had the others."""
        key = _key(passes, context.calibration)
        if key in self._kept:
            log.info("An earlier recipe has done this.")
            made, done, used = self._kept.pop(key)
            model.become(made)
            context.images.used |= used
        else:
            done = passes[-1].apply(model, context)
        self._wanted[key] -= 1
        if self._wanted[key] > 0:
            self._kept[key] = copy.deepcopy(model), done, set(context.images.used)
        return done


def _key(passes: Sequence[Pass], calibration: Calibration) -> str:
    return content_key([step.record() for step in passes], calibration.model_dump())


def check_model_and_recipe(model: Model | ForeignModel, recipe: Recipe, target: Target) -> None:
    """Refuse, before any work, what this model or this target cannot take."""
    if isinstance(model, ForeignModel):
        return
    model.check_exportable()
    recipe.check(model)
    if target.engine.runs_checkpoint:
        model.network.check_capturable(model.card.source.name, target.name)
    if model.scheme and not target.takes(model.scheme):
        raise InputError(
            f"This bundle is quantized for another kind of target than {target.name}. Quantize "
            "it again: `vitedge export BUNDLE --target T --precision int8 --calibration DIR`."
        )
    recipe.check_target(target)


def build_bundle(
    problem: Problem,
    model: Model | ForeignModel,
    recipe: Recipe,
    destination: Path,
    shared: SharedPasses | None = None,
) -> Artifact:
    """The bundle at `destination`, made now unless an interrupted run already finished it.

    It has no threshold and no test for unknown images until a run's `LastStep`.
    """
    if destination.exists():
        return open_artifact(destination)
    if isinstance(model, ForeignModel):
        write_foreign_bundle(model, destination, problem.target, Recipe("as-given").record())
        return open_artifact(destination)
    quick = copy.deepcopy(model) if recipe.quick else None
    resolved = apply_recipe(problem, model, recipe, shared)
    if quick and recipe.quick:
        own = apply_recipe(problem.within(QUICK_FOLDER), quick, recipe.quick.recipe)
        own = own if own.passes else recipe.quick.recipe  # a quick stage must have some
        resolved = replace(resolved, quick=replace(recipe.quick, recipe=own))
    export_bundle(problem, model, resolved, destination, quick)
    return open_artifact(destination)


def apply_recipe(
    problem: Problem,
    model: Model,
    recipe: Recipe,
    shared: SharedPasses | None = None,
    original: Model | None = None,
) -> Recipe:
    """Change the model in place, and give the recipe with every choice written in.

    If earlier passes made the model, the `original` that they started from is its teacher.
    """
    context, passes = context_for(problem, original or model, recipe), recipe.passes
    resolved, shared = [], shared or SharedPasses()
    keep_answers(problem, model, passes)
    for number, step in enumerate(passes, start=1):
        log.info("Pass %d of %d: %s.", number, len(passes), step.name)
        before = model.network.structure
        with FastProducts():
            done = shared.apply(passes[:number], model, context)
        if step.only_reshapes and model.network.structure == before:
            log.info("`%s` changes nothing in this model, and is left out.", step.name)
            continue
        resolved += done
        model.card.steps += [each.record() for each in done]
        if step.renews_teacher and context.teacher:
            context = replace(context, teacher=Teacher(model))
    model.card.note_fitted(context.images.used)
    return replace(recipe, passes=tuple(resolved))


def context_for(problem: Problem, model: Model, recipe: Recipe) -> Context:
    drawn = CalibrationImages(problem.images, recipe.calibration)
    teacher = Teacher(model) if any(step.needs_teacher for step in recipe.passes) else None
    return Context(problem, recipe.calibration, drawn, teacher)


def keep_answers(problem: Problem, model: Model, passes: Sequence[Pass]) -> None:
    """With no classes, a new head is fitted to what the model gives before the `passes`."""
    card, fitters = model.card, [step for step in passes if step.fits_head]
    if fitters and not (card.labels or model.teacher_answers or fitters[0].comes_first):
        known = {image.digest for image in problem.labelled}
        others = draw([x for x in problem.images if x.digest not in known], MAX_UNLABELLED)
        model.teacher_answers = answers_of(model, [*problem.labelled, *others])


def export_bundle(
    problem: Problem, model: Model, resolved: Recipe, destination: Path, quick: Model | None = None
) -> None:
    """`quick` is the model that the recipe's quick stage made."""
    with TemporaryDirectory() as scratch:
        inner = None
        if quick and resolved.quick:
            export_bundle(
                problem, quick, resolved.quick.recipe, inner := Path(scratch, QUICK_FOLDER)
            )
            card, theirs = model.card, quick.card
            card.note_fitted(theirs.fitted_on)
            card.probed_on = sorted({*card.probed_on, *theirs.probed_on, *theirs.trained_on})
        log.info("Exporting %s.", resolved.name)
        some = CalibrationImages(problem.images, resolved.calibration).order[:CHECK_IMAGES]
        pixels = [model.card.preprocessing.load(image.path) for image in some]
        sample = np.stack(pixels) if len(pixels) > 1 else None
        record, labelled = resolved.record(), problem.labelled
        write_bundle(model, destination, problem.target, record, sample, inner, labelled)
