"""Running a recipe on a model, and writing the result as a bundle."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np

from vitedge.calibrate.images import CalibrationImages
from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw
from vitedge.export.artifact import Artifact, CascadeRecord, open_artifact
from vitedge.export.bundle import write_bundle
from vitedge.export.onnx_file import CHECK_IMAGES, check_exportable
from vitedge.models.model import Model
from vitedge.passes import Context, Pass
from vitedge.passes.base import Search
from vitedge.passes.student import MAX_UNLABELLED, pseudo_labels
from vitedge.pipeline.recipe import Recipe
from vitedge.pipeline.shared_passes import SharedPasses
from vitedge.runtime.manifest import QUICK_FOLDER
from vitedge.support.errors import InputError
from vitedge.support.progress import log
from vitedge.targets import Target
from vitedge.targets.target import TORCH_ENGINES
from vitedge.training.task import Task, Workspace
from vitedge.training.teacher import Teacher


def check_model_and_recipe(model: Model, recipe: Recipe, target: Target) -> None:
    """Refuse, before any work, what this model or this target cannot take."""
    check_exportable(model)
    recipe.check(model)
    if target.engine in TORCH_ENGINES:
        model.require_capturable(target.name)
    if model.scheme and not target.takes(model.scheme):
        raise InputError(
            f"This bundle is quantized for another kind of target than {target.name}. Quantize "
            "it again: `vitedge export BUNDLE --target T --precision int8 --calibration DIR`."
        )
    recipe.check_target(target)


@dataclass(frozen=True)
class Pipeline:
    """What recipes are run with. None of `images` scores, so no pass can read one that does."""

    images: Sequence[ImageFile]
    target: Target
    task: Task = field(default_factory=Task)
    search: Search | None = None

    def check_task(self, model: Model, recipe: Recipe) -> None:
        """Refuse, before any work, labelled images that the recipe cannot use."""
        for step in recipe.passes:
            step.check_task(model, self.task)
        if recipe.cascade:
            model.card.require_one_class("A cascade")
            self.check_task(model, recipe.cascade.recipe)

    def build(
        self, model: Model, recipe: Recipe, destination: Path, shared: SharedPasses | None = None
    ) -> Artifact:
        """The bundle at `destination`, made now unless an interrupted run already finished it.

        It has no threshold and no test for unknown images until a run's `LastStep`.
        """
        if not destination.exists():
            quick = copy.deepcopy(model) if recipe.cascade else None
            resolved = self.apply(model, recipe, shared)
            if quick and recipe.cascade:
                workspace = self.task.workspace and self.task.workspace.within(QUICK_FOLDER)
                own = self.with_workspace(workspace).apply(quick, recipe.cascade.recipe)
                own = own if own.passes else recipe.cascade.recipe  # a quick stage must have some
                resolved = replace(resolved, cascade=replace(recipe.cascade, recipe=own))
            self.export(model, resolved, destination, quick)
        return open_artifact(destination)

    def apply(self, model: Model, recipe: Recipe, shared: SharedPasses | None = None) -> Recipe:
        """Change the model in place, and give the recipe with every choice written in."""
        context, passes = self.context(model, recipe), recipe.passes
        resolved, shared = [], shared or SharedPasses()
        self.keep_embeddings(model, passes)
        for number, step in enumerate(passes, start=1):
            log.info("Pass %d of %d: %s.", number, len(passes), step.name)
            before = model.network.structure
            done = shared.apply(passes[:number], model, context)
            if step.only_reshapes and model.network.structure == before:
                log.info("`%s` changes nothing in this model, and is left out.", step.name)
                continue
            resolved += done
            model.card.steps += [each.record() for each in done]
            if step.renews_teacher and context.teacher:
                context = replace(context, teacher=Teacher(model))
        model.card.fitted_on = sorted(context.images.used.union(model.card.fitted_on))
        return replace(recipe, passes=tuple(resolved))

    def keep_embeddings(self, model: Model, passes: Sequence[Pass]) -> None:
        """A new head is fitted to those of the model as it is before the `passes`."""
        card, labelled = model.card, self.task.labelled
        fitters = [step for step in passes if step.fits_head]
        if card.is_embedding and fitters and not (card.pseudo_labels or fitters[0].comes_first):
            known = {image.digest for image in labelled}
            others = draw(
                [each for each in self.images if each.digest not in known], MAX_UNLABELLED
            )
            card.pseudo_labels = pseudo_labels(model, others, labelled)

    def export(
        self, model: Model, resolved: Recipe, destination: Path, quick: Model | None = None
    ) -> None:
        """`quick` is the model that a cascade in the recipe made."""
        if not (quick and resolved.cascade):
            return self._write(model, resolved, destination)
        with TemporaryDirectory() as scratch:
            self._write(quick, resolved.cascade.recipe, folder := Path(scratch, QUICK_FOLDER))
            card, theirs = model.card, quick.card
            card.fitted_on = sorted({*card.fitted_on, *theirs.fitted_on})
            card.probed_on = sorted({*card.probed_on, *theirs.probed_on, *theirs.trained_on})
            record = CascadeRecord(threshold=resolved.cascade.threshold)
            return self._write(model, resolved, destination, (folder, record))

    def _write(
        self,
        model: Model,
        resolved: Recipe,
        destination: Path,
        cascade: tuple[Path, CascadeRecord] | None = None,
    ) -> None:
        log.info("Exporting %s.", resolved.name)
        some = CalibrationImages(self.images, resolved.calibration).order[:CHECK_IMAGES]
        pixels = [model.card.preprocessing.load(image.path) for image in some]
        sample = np.stack(pixels) if len(pixels) > 1 else None
        write_bundle(model, destination, self.target, resolved.record(), sample, cascade)

    def context(self, model: Model, recipe: Recipe) -> Context:
        drawn = CalibrationImages(self.images, recipe.calibration)
        teacher = Teacher(model) if any(step.needs_teacher for step in recipe.passes) else None
        return Context(self.target, recipe.calibration, drawn, self.task, teacher, self.search)

    def with_workspace(self, workspace: Workspace | None) -> Self:
        return replace(self, task=replace(self.task, workspace=workspace))
