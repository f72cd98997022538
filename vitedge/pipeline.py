"""Running a recipe on a model, and writing the result as a bundle."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vitedge.calibrate.images import CalibrationImages
from vitedge.data.folders import ImageFile
from vitedge.errors import InputError
from vitedge.export.artifact import Artifact, open_artifact
from vitedge.export.bundle import write_bundle
from vitedge.export.onnx_file import CHECK_IMAGES, check_exportable
from vitedge.models.model import Model
from vitedge.passes import Context
from vitedge.passes.quantize import Quantize
from vitedge.progress import log
from vitedge.recipe import Recipe
from vitedge.targets import Target


def check_plan(model: Model, recipe: Recipe, target: Target) -> None:
    """Refuse, before any work, what this model or this target cannot take."""
    check_exportable(model)
    recipe.check(model)
    if model.scheme and model.scheme != target.scheme_for(model.precision):
        raise InputError(
            f"This bundle is quantized for another kind of target than {target.name}. Quantize "
            "it again: `vitedge export BUNDLE --target T --precision int8 --calibration DIR`."
        )
    check_recipe(recipe, target)


def check_recipe(recipe: Recipe, target: Target) -> None:
    for step in recipe.passes:
        if isinstance(step, Quantize):
            target.require(step.weights)
            if step.mode == "dynamic" and target.on_gpu:
                raise InputError(
                    f"The recipe '{recipe.name}' asks for dynamic ranges, which {target.name} "
                    "cannot run. Give `mode: auto`."
                )


def apply_recipe(
    model: Model, recipe: Recipe, images: Sequence[ImageFile], target: Target
) -> tuple[Model, Recipe]:
    """The compressed model, and the recipe with every choice written in. `model` is used up."""
    drawn = CalibrationImages(images, recipe.calibration)
    context = Context(target.scheme_for, target.best_mode, recipe.calibration, drawn)
    resolved = []
    for number, step in enumerate(recipe.passes, start=1):
        log.info("Pass %d of %d: %s.", number, len(recipe.passes), step.name)
        model, settings = step.apply(model, context)
        resolved.append(settings)
        model.card.steps.append(settings.record())
    model.card.fitted_on = sorted(context.images.used.union(model.card.fitted_on))
    return model, replace(recipe, passes=tuple(resolved))


def build(
    model: Model, recipe: Recipe, images: Sequence[ImageFile], target: Target, destination: Path
) -> Artifact:
    """The bundle at `destination`, made now unless an interrupted run already finished it."""
    if not destination.exists():
        model, resolved = apply_recipe(model, recipe, images, target)
        log.info("Exporting %s.", recipe.name)
        some = CalibrationImages(images, recipe.calibration).order[:CHECK_IMAGES]
        pixels = [model.card.preprocessing.load(image.path) for image in some]
        sample = np.stack(pixels) if len(pixels) > 1 else None
        write_bundle(model, destination, target, resolved.record(), sample)
    return open_artifact(destination)
