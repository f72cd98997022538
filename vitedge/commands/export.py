"""`export`: a model as a bundle, which is measured only if there are images for that."""

import shutil
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

from vitedge.commands.arguments import harness_for, load_runnable, take_output_of
from vitedge.commands.flow import Assignment, Plan, Request, execute, pose, step_for
from vitedge.commands.options import ExportOptions, ModelLike, PathLike, command_line, takes_options
from vitedge.data.checks import check_calibration
from vitedge.data.folders import ImageFile, check_readable, clips_as_frames, with_bit_depth
from vitedge.data.layouts import unlabelled_part
from vitedge.data.roles import Split, split_images
from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.deploy.bundle import amend_manifest, copy_bundle
from vitedge.deploy.harness import Harness, cpu_harness
from vitedge.deploy.targets import FLOAT_PRECISIONS, Target, find_target
from vitedge.measure.results import load_results
from vitedge.measure.variants import Entry
from vitedge.models.card import Card
from vitedge.models.foreign import ForeignModel
from vitedge.models.model import Model
from vitedge.models.wrapped import Wrapped
from vitedge.passes.quantize import Quantize
from vitedge.pipeline.build import build_bundle, check_model_and_recipe
from vitedge.pipeline.recipe import Recipe, load_recipe
from vitedge.pipeline.run_folder import RunFolder
from vitedge.report.shown import Results
from vitedge.report.terminal import show_results
from vitedge.runtime.manifest import BUNDLE_FOLDER, find_bundle
from vitedge.support.constraints import Constraints
from vitedge.support.files import staged
from vitedge.support.messages import InputError, log, silenced
from vitedge.tasks import labelling_of

WITHOUT_IMAGES = Quantize(mode="dynamic", smoothing=False, bias_correction=False, float_layers=[])


@takes_options
def export_model(model: ModelLike, out: PathLike, **options: Unpack[ExportOptions]) -> Results:
    """Write `model` as a bundle in `out`, quantized if it is, and else in the target's float.

    "int8" and "fp8" run the recipe of that name on `calibration`. Without images, "int8" only
    rounds, which ONNX Runtime on a CPU alone allows. A new file needs thresholds of its own, which
    are set on `data`, or else on that of the bundle's run.
    """
    command = command_line("export", export_model, model, {"out": out, **options})
    where = find_target(options["target"])
    precision = options["precision"] and options["precision"].lower()
    if precision in FLOAT_PRECISIONS:
        where = where.in_float(precision)
    elif precision:
        where.require(precision)
    request = Request.checked(command, model, options["data"], out, options)
    kept = _as_it_is(request, precision, where)
    if options["data"] is None and not kept and (data := _data_of_its_run(request)):
        log.info("The new file's thresholds are set on %s, as those of its run were.", data)
        options = options | {"data": data}
        request = Request.checked(command, model, data, out, options)
    if options["data"] is not None:
        opening = harness_for(where, options, allow_accuracy_only=True)
    elif options["device"]:
        raise InputError(
            "--device is where the images in --data are scored. Give both, or neither."
        )
    else:
        opening = nullcontext(replace(cpu_harness(), target=where, accuracy_only=True))
    with TemporaryDirectory() as scratch:
        if kept:
            return execute(request, opening, partial(_plan_copy, request, kept, Path(scratch)))
        return execute(request, opening, partial(_plan, request, precision))


def _plan(request: Request, precision: str | None, harness: Harness) -> Plan:
    inputs, target = request.inputs, harness.target
    source = load_runnable(inputs.spec)
    if isinstance(source, ForeignModel) and source.card.task.is_dense and inputs.calibration:
        source = inputs.spec.load()
    if isinstance(source, ForeignModel):
        if precision not in (None, source.precision) or inputs.calibration:
            raise InputError(
                f"{inputs.spec.name} is exported as it is. Drop --precision and --calibration."
            )
        recipe = Recipe(source.precision)
    else:
        recipe = _recipe(source, precision, bool(inputs.calibration), target)
    check_model_and_recipe(source, recipe, target)
    card = source.card
    model = None if isinstance(source, ForeignModel) else source
    if request.options["data"] is None:
        assignment = _without_data(request, card, model)
    else:
        split = request.split(True, card, card.stated_output)
        take_output_of(split.score, card)
        assignment = pose(request, card, split, False, model)
    if card.stated_output is None and card.task.head_width(card.labels) > 1:
        log.info("Each image gets one class, by a softmax. If that is wrong, give --output.")

    def make(run: RunFolder) -> list[Entry]:
        folder = run.variant(recipe.name)
        artifact = build_bundle(assignment.problem(harness), source, recipe, folder)
        return [Entry(recipe.name, "reference", artifact, run.relative(folder))]

    return Plan(assignment, ("export", source.identity(), recipe.record(), target.key()), make)


def _data_of_its_run(request: Request) -> Path | None:
    """If the bundle has what only images can set again, and its own are still in their place."""
    spec = request.inputs.spec
    if spec.module is not None or not (bundle := find_bundle(spec.name)):
        return None
    limits = request.constraints(card := open_artifact(bundle).manifest)
    need = step_for(card).need(card, limits)
    if need or (limits.reject_unknown and not request.inputs.calibration):
        with suppress(InputError), silenced():
            if (used := load_results(bundle.parent).data) and used.source:
                split = split_images(Path(used.source), labelling=labelling_of(card.stated_output))
                return Path(used.source) if card.history.fitted_among(split.fit) else None
    return None


def _without_data(request: Request, card: Card, model: Model | None) -> Assignment:
    inputs, constraints, images = request.inputs, request.constraints(card), list[ImageFile]()
    if inputs.calibration:
        images = clips_as_frames(unlabelled_part(inputs.calibration, "--calibration").read())
    if need := step_for(card).need(card, constraints):
        raise InputError(
            f"{need.what} holds for one file only, and this is a new one. Give --data with "
            f"{need.such} that the model has not learned, such as the folder that it was made with."
        )
    if constraints.reject_unknown and not images:
        raise InputError(
            "A test for unknown images holds for one file only, and this is a new one. Give --data "
            "to fit it again, or --reject-unknown 0 to go without."
        )
    card.preprocessing = with_bit_depth(card.preprocessing, images)
    check_readable(images, card.preprocessing)
    check_calibration(images, [])
    inputs.check_against_own_code(card, images, model)
    return Assignment(card, Split(images, [], [], "", {}, group_by=card.group_by), constraints)


def _as_it_is(request: Request, precision: str | None, target: Target) -> Artifact | None:
    """The bundle, if it is to stay the same model and has what a new file would lose."""
    inputs, spec = request.inputs, request.inputs.spec
    if spec.module is not None or not (bundle := find_bundle(spec.name)):
        return None
    made, wanted = (artifact := open_artifact(bundle)).manifest, target.deployment([])
    # Where none is stored, the depth of 16-bit files changes no answer that it has given.
    framing = replace(spec.framing, bits=made.preprocessing.bits and spec.framing.bits)
    is_same = (
        not (replace(spec, framing=framing).is_changed or inputs.objects or inputs.folders)
        and request.limits == Constraints()
        and precision in (None, made.precision)
        and (made.target, made.deployment.tensorrt) == (target.name, wanted.tensorrt)
    )
    if artifact.inner and not is_same:
        raise InputError(
            f"{bundle} is a {artifact.composition}, and `export` could change only its last "
            "stage. To make it again, give its run's recipe.yaml to `vitedge compress`, with the "
            "original model."
        )
    has_more = artifact.inner or made.gate or made.familiar or made.thresholds
    return artifact if is_same and has_more else None


def _plan_copy(request: Request, kept: Artifact, scratch: Path, harness: Harness) -> Plan:
    """It is copied at once, as the run may be about to move it aside."""
    made, bits = kept.manifest, request.inputs.spec.framing.bits
    copy_bundle(kept.folder, copy := scratch / BUNDLE_FOLDER)
    if bits:
        amend_manifest(copy, {"preprocessing": asdict(replace(made.preprocessing, bits=bits))})

    def make(run: RunFolder) -> list[Entry]:
        if not (folder := run.variant(made.precision)).exists():
            with staged(folder) as staging:
                shutil.copytree(copy, staging)
        found = open_artifact(folder), run.relative(folder)
        return [Entry(made.precision, "reference", *found, is_finished=True)]

    assignment = Assignment(made, Split([], [], [], "", {}), Constraints())
    return Plan(assignment, ("export", made.model_dump(), bits), make)


def _recipe(model: Model, precision: str | None, has_images: bool, target: Target) -> Recipe:
    """It first takes a quantized model back to float, if that is asked for or needed."""
    if precision in FLOAT_PRECISIONS or (precision and has_images):
        model.dequantize()
    if precision in (None, model.precision, *FLOAT_PRECISIONS):
        if has_images:
            raise InputError(
                "--calibration serves only to quantize. Drop it, or give --precision int8."
            )
        return Recipe(model.precision if model.scheme else target.float_precision)
    assert precision
    if has_images:
        return load_recipe(precision)
    if target.engine.activation_mode != "dynamic" or isinstance(model.network, Wrapped):
        raise InputError(
            f"{precision.upper()} for {model.card.source.name} on {target.name} needs images to "
            "set its ranges. Give --calibration DIR."
        )
    return Recipe(precision, (WITHOUT_IMAGES,))


def export_command(**given: Any) -> bool:
    return show_results(export_model(**given), given["out"])
