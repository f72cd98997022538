"""What commands do with their arguments: the model, the images, and where it is to run."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np

from vitedge.commands.options import DataLike, ModelLike, PathLike
from vitedge.data.copies import Grouping
from vitedge.data.folders import ImageFile, require_folder
from vitedge.data.labels import is_nameless
from vitedge.data.layouts import Data, Part
from vitedge.data.roles import Split
from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.deploy.harness import Harness, open_harness
from vitedge.deploy.targets import Target, find_target
from vitedge.models.card import Card, read_as
from vitedge.models.foreign import ForeignModel
from vitedge.models.framing import Framing
from vitedge.models.spec import ModelSpec
from vitedge.runtime.engines import Engine
from vitedge.runtime.inputs.files import expand_paths
from vitedge.runtime.manifest import find_bundle
from vitedge.support import defaults
from vitedge.support.messages import InputError, log
from vitedge.tasks import check_metric_name, labelling_of, task_for, task_named
from vitedge.tasks.task import MULTI_LABEL, SEGMENTATION

if TYPE_CHECKING:
    from vitedge.commands.objects import GivenObjects
    from vitedge.models.model import Model


@overload
def as_path(given: PathLike) -> Path: ...
@overload
def as_path(given: None) -> None: ...
def as_path(given: PathLike | None) -> Path | None:
    if not isinstance(given, str | os.PathLike | None):
        raise InputError(f"A path is given as a {type(given).__name__}. Give text, or a Path.")
    return None if given is None else Path(given).expanduser()


def input_files(images: PathLike | Sequence[PathLike]) -> list[Path]:
    given = [images] if isinstance(images, PathLike) else images
    return expand_paths([as_path(path) for path in given])


def model_spec(model: ModelLike, options: Mapping[str, Any]) -> ModelSpec:
    """Of the options, a command may have only some."""
    size, output = options.get("size"), options.get("output")
    size = size if size is None else tuple(np.resize(size, 2).tolist())
    numbers = (options.get(name) for name in ("roi", "mean", "std"))
    roi, mean, std = (None if each is None else list(map(float, each)) for each in numbers)
    resize, kind, bits, tile = (options.get(x) for x in ("resize", "filter", "bits", "tile"))
    framing = Framing(roi, resize, mean, std, size, kind, bits, tile=tile)
    weights, labels = (_or_path(options.get(name)) for name in ("weights", "labels"))
    if isinstance(labels, set | frozenset):
        raise InputError(
            "`labels` is a set, which has no order. Give a list, in that of the outputs."
        )
    labels = labels if isinstance(labels, Path | None) else list(labels)
    output = output and task_named(output).name
    check_metric_name(options.get("metric"))
    if isinstance(model, PathLike):
        return ModelSpec(str(model), weights, labels, framing, output)
    if isinstance(model, type):
        raise InputError(f"`model` is the class {model.__name__}. Give an instance of it.")
    return ModelSpec(type(model).__name__, weights, labels, framing, output, model)


def _or_path(given: Any) -> Any:
    return as_path(given) if isinstance(given, PathLike) else given


@dataclass(frozen=True)
class Inputs:
    """The model and the images, whether they came as paths or as the user's own `objects`.

    A bundle `keeps_framing` beside a data set, whose transform is for the model as it once was.
    """

    spec: ModelSpec
    path: Path | None
    calibration: Path | Part | None
    label_column: str | None = None
    objects: "GivenObjects | None" = None
    keeps_framing: bool = False

    @classmethod
    def of(
        cls,
        model: ModelLike,
        data: DataLike | None,
        options: Mapping[str, Any],
        learns: bool = False,
    ) -> Self:
        """One that `learns` takes the framing of its data, whatever it had."""
        spec, calibration = model_spec(model, options), _or_path(options.get("calibration"))
        given, column, transform = _or_path(data), options.get("label_column"), options["transform"]
        path = given if isinstance(given, Path) else None
        if path and not path.exists():
            require_folder(path, "--data")
        if isinstance(calibration, Path):
            require_folder(calibration, "--calibration")
        spec.label_names()  # refuses a faulty file
        Grouping.of(options.get("group_by"), None).compiled()  # refuses a faulty pattern
        if transform is None and all(
            isinstance(each, Path | None) for each in (given, calibration)
        ):
            return cls(spec.with_recorded(), path, calibration, column)
        from vitedge.commands.objects import GivenObjects  # late, as it needs torch

        objects = GivenObjects(given, calibration, transform, spec.framing)
        keeps = spec.is_bundle and transform is None and not learns
        spec = spec if keeps else replace(spec, framing=objects.reading.framing)
        spec = replace(spec, classes=objects.names(spec.label_names()) or ())
        return cls(spec.with_recorded(), path, objects.calibration, column, objects, keeps)

    @property
    def folders(self) -> list[Path]:
        return [each for each in (self.path, self.calibration) if isinstance(each, Path)]

    def target_names(self, card: Card | None = None) -> list[str]:
        """A data set's targets that have no names are the outputs of the model with that `card`."""
        count = self.objects.count if self.objects else 0
        own = card and len(card.labels) >= count > 0 and (card.synsets or card.labels)
        return list(self.spec.classes or own or map(str, range(count)))

    def data(self, card: Card | None = None) -> Data:
        found: Data | None = self.path
        if self.objects:
            output = self.spec.output or (card.stated_output if card else None)
            found = self.objects.data(
                self.target_names(card), self.label_column, labelling_of(output)
            )
        assert found
        return found

    @property
    def warnings(self) -> list[str]:
        """Those that were logged while the objects were read."""
        return self.objects.warnings if self.objects else []

    def check_against_own_code(
        self, card: Card, images: Sequence[ImageFile], model: "Model | None"
    ) -> None:
        """Refuse to read or answer real files otherwise than the user's objects do.

        With no `model`, the `card` is that of a finished graph, which has its input's shape.
        """
        trials = None
        if self.objects and self.keeps_framing:
            self.objects.reading.warn_if_unlike(card.preprocessing)
        elif self.objects:
            trials = self.objects.reading.check(card.preprocessing, images)
        # A new head, or a module that came from a bundle, has a framing that is not assumed.
        if model and self.spec.module is not None and card.framing_is_assumed:
            from vitedge.commands.objects.reading import check_answers

            check_answers(self.spec, model, trials, images, self.target_names(card))
        self.spec.warn_of_assumed(card, not model or model.knows_its_size)


def take_output_of(images: Sequence[ImageFile], card: Card) -> None:
    """Where the model does not say what its outputs are, images with several labels do."""
    if not card.stated_output and task_for(images) == MULTI_LABEL:
        log.info("The images have several labels each, so each output is read by a sigmoid.")
        read_as(card, MULTI_LABEL)
    if images and (legend := images[0].legend):
        if card.labels:
            read_as(card, SEGMENTATION)  # refuses any other model, and says what to do
        if card.skips_mask_zero and not legend.is_named:
            raise InputError(
                f"{card.source.name} was trained with `do_reduce_labels`, so its first class may "
                "be a mask's 0 or its 1. Say which in classes.txt, with a line for each value: "
                f"`ignore: 0`, `{card.labels[0]}: 1`, and so on."
            )
        if is_nameless(card.labels) and len(card.labels) == len(legend.names):
            card.labels = [*legend.names]
    if not (card.task.labelling.is_optional or all(image.class_name for image in images)):
        raise InputError(
            "Some images have no label, and only an embedding is scored without. Label them."
        )


def harness_for(
    target: Target, options: Mapping[str, Any], allow_accuracy_only: bool = False
) -> AbstractContextManager[Harness]:
    where = options["threads"], options["device"], options["device_python"]
    return open_harness(target, *where, allow_accuracy_only)


def give_new_head(model: "Model", names: list[str], split: Split, spec: ModelSpec) -> None:
    """For the user's classes, and with their framing. It is yet to be fitted."""
    kind = spec.output or task_for([*split.labelled, *split.score])
    task, framing = task_named(kind), spec.framing.for_new_classes()
    model.take_framing(framing)  # first, as a new decoder is built for one size
    if not (framing.size or model.card.output_kind == kind):
        model.resize_near(task.input_for(split.labelled, model.card.preprocessing))
    model.reset_head(task.head_labels(names), kind)
    # The head is about to learn with this framing, whatever the weights were trained with.
    model.card.framing_is_assumed, model.card.is_regression = False, False


def require_bundle(given: PathLike) -> Path:
    if not (folder := find_bundle(given)):
        raise InputError(
            f"{given} is not a bundle: it has no manifest.json. Give the `bundle` folder of a "
            "run, or make one with `vitedge export MODEL --out DIR`."
        )
    return folder


def open_bundles(models: Sequence[PathLike]) -> list[Artifact | None]:
    return [open_artifact(bundle) if bundle else None for bundle in map(find_bundle, models)]


def choose_target(options: Mapping[str, Any], bundles: Sequence[Artifact | None]) -> Target:
    """This machine's CPU unless named. A bundle runs on its own engine, if that may be there."""
    given, device, precision = options["target"], options["device"], options.get("precision")
    own = next((bundle.manifest for bundle in bundles if bundle), None)
    engine = own.deployment.engine if own and (device or not own.deployment.for_gpu) else None
    target = find_target(given or engine or defaults.TARGET)
    if target.engine.runs_checkpoint:
        inherited = own.deployment.float_precision if own and own.deployment.for_gpu else None
        return target.in_float(precision or inherited)
    if precision and all(bundles):
        raise InputError(
            "A bundle runs at the precision that it has. Drop --precision, or make another with "
            "`vitedge export`."
        )
    return target.in_float(precision)


def cpu_notice(name: str, artifact: Artifact, engine: Engine) -> str | None:
    if not engine.is_reference or not artifact.manifest.deployment.for_gpu:
        return None
    return (
        f"{name} is made for {artifact.manifest.target}, and runs here on the CPU, with ONNX "
        "Runtime. That shows its accuracy, but not its speed. Give --device or --target for that."
    )


def load_runnable(spec: ModelSpec) -> "Model | ForeignModel":
    model = spec.load_onnx() if spec.is_onnx else spec.load()
    model.card.require_supported()
    return model


def export_as_is(model: "Model | ForeignModel", target: Target, folder: Path) -> Artifact:
    # Imported late, so that a bundle is measured without torch.
    from vitedge.pipeline.build import build_bundle, check_model_and_recipe
    from vitedge.pipeline.recipe import Recipe
    from vitedge.training.problem import Problem

    check_model_and_recipe(model, recipe := Recipe(model.card.source.name), target)
    return build_bundle(Problem([], target), model, recipe, folder)
