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
from vitedge.models.vit import ViT
from vitedge.passes import Context, Pass
from vitedge.passes.fit_head import FitHead
from vitedge.passes.quantize import Quantize
from vitedge.passes.quantize_weights import QuantizeWeights
from vitedge.passes.shrink import Shrink
from vitedge.progress import log
from vitedge.recipe import Recipe
from vitedge.runtime.deployable import CPU_ENGINE
from vitedge.sharing import SharedPasses
from vitedge.targets import Target
from vitedge.training.task import Task
from vitedge.training.teacher import Teacher
from vitedge.training.threshold import check_gate, head_has_learned, set_gate

NO_TASK = Task()


def check_plan(model: Model, recipe: Recipe, target: Target) -> None:
    """Refuse, before any work, what this model or this target cannot take."""
    check_exportable(model)
    recipe.check(model)
    if model.scheme and not target.takes(model.scheme):
        raise InputError(
            f"This bundle is quantized for another kind of target than {target.name}. Quantize "
            "it again: `vitedge export BUNDLE --target T --precision int8 --calibration DIR`."
        )
    check_recipe(recipe, target)


def check_recipe(recipe: Recipe, target: Target) -> None:
    for step in recipe.passes:
        if isinstance(step, QuantizeWeights) and target.engine != CPU_ENGINE:
            raise InputError(
                f"The recipe '{recipe.name}' has `quantize_weights`, whose files are for ONNX "
                f"Runtime on a CPU, and not {target.name}. Use --target {CPU_ENGINE}, or `int8`."
            )
        if isinstance(step, Quantize):
            target.require(step.activations)
            if step.mode == "dynamic" and target.best_mode != "dynamic":
                raise InputError(
                    f"The recipe '{recipe.name}' asks for dynamic ranges, which {target.name} "
                    "cannot run. Give `mode: auto`."
                )


def check_task(model: Model, recipe: Recipe, task: Task) -> None:
    """Refuse, before any work, labelled images that the recipe or the demands cannot do with."""
    check_gate(model.card, task.labelled, task.demands)
    for step in _with_refit(model, recipe, task):
        step.check_task(model, task)


def apply_recipe(
    model: Model,
    recipe: Recipe,
    images: Sequence[ImageFile],
    target: Target,
    task: Task = NO_TASK,
    shared: SharedPasses | None = None,
) -> tuple[Model, Recipe]:
    """The compressed model, and the recipe with every choice written in. `model` is used up."""
    context, passes = (
        context_for(model, recipe, images, target, task),
        _with_refit(model, recipe, task),
    )
    resolved, shared = [], shared or SharedPasses()
    for number, step in enumerate(passes, start=1):
        log.info("Pass %d of %d: %s.", number, len(passes), step.name)
        done = shared.apply(passes[:number], model, context)
        resolved += done
        model.card.steps += [each.record() for each in done]
    model.card.fitted_on = sorted(context.images.used.union(model.card.fitted_on))
    if task.demands.ok_class is not None:
        set_gate(model, task.labelled, task.demands)
    elif model.card.gate and passes:
        log.warning(
            "The pass/reject threshold was set for the model before this recipe. To set it anew, "
            "run `vitedge compress` with labelled training images."
        )
    return model, replace(recipe, passes=tuple(resolved))


def context_for(
    model: Model, recipe: Recipe, images: Sequence[ImageFile], target: Target, task: Task
) -> Context:
    drawn = CalibrationImages(images, recipe.calibration)
    teacher = Teacher(model) if any(step.needs_teacher for step in recipe.passes) else None
    from_target = target.scheme_for, target.best_mode
    return Context(*from_target, recipe.calibration, drawn, target.precisions, task, teacher)


def _with_refit(model: Model, recipe: Recipe, task: Task) -> tuple[Pass, ...]:
    """A threshold needs held-out answers, which fitting a head anew gives for every image."""
    passes = recipe.passes
    if task.demands.ok_class is None or not passes or isinstance(passes[-1], FitHead | Shrink):
        return passes
    is_probed = head_has_learned(model.card, task.labelled)
    is_probed = is_probed or any(isinstance(step, FitHead) for step in passes)
    return (*passes, FitHead()) if is_probed and isinstance(model.network, ViT) else passes


def build(
    model: Model,
    recipe: Recipe,
    images: Sequence[ImageFile],
    target: Target,
    destination: Path,
    task: Task = NO_TASK,
    shared: SharedPasses | None = None,
) -> Artifact:
    """The bundle at `destination`, made now unless an interrupted run already finished it."""
    if not destination.exists():
        model, resolved = apply_recipe(model, recipe, images, target, task, shared)
        export(model, resolved, images, target, destination)
    return open_artifact(destination)


def export(
    model: Model, resolved: Recipe, images: Sequence[ImageFile], target: Target, destination: Path
) -> None:
    log.info("Exporting %s.", resolved.name)
    fitted = set(model.card.fitted_on)
    clips = {image.clip for image in images if image.clip and image.digest in fitted}
    model.card.fitted_on = sorted(fitted | clips)
    some = CalibrationImages(images, resolved.calibration).order[:CHECK_IMAGES]
    pixels = [model.card.preprocessing.load(image.path) for image in some]
    sample = np.stack(pixels) if len(pixels) > 1 else None
    write_bundle(model, destination, target, resolved.record(), sample)
