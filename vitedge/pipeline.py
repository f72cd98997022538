"""Running a recipe on a model, and writing the result as a bundle."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vitedge.calibrate.images import CalibrationImages
from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Artifact, open_artifact
from vitedge.export.bundle import write_bundle
from vitedge.export.onnx_file import CHECK_IMAGES
from vitedge.models.model import Model
from vitedge.passes import Context
from vitedge.progress import log
from vitedge.recipe import Recipe
from vitedge.targets import Target


def apply_recipe(
    model: Model, recipe: Recipe, images: Sequence[ImageFile], target: Target
) -> tuple[Model, Recipe]:
    """The compressed model, and the recipe with every choice written in. `model` is used up."""
    drawn = CalibrationImages(images, recipe.calibration)
    context = Context(target.scheme, target.best_mode, recipe.calibration, drawn)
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
        write_bundle(model, destination, target.name, resolved.record(), target.check_graph, sample)
    return open_artifact(destination)
