"""`export`: a bundle, with nothing measured."""

from typing import Unpack

from vitedge.api.shared.arguments import Inputs, as_path, unknown_rate_of
from vitedge.api.shared.flags import command_line, takes_options
from vitedge.api.shared.options import ExportOptions, ModelLike, PathLike
from vitedge.api.shared.running import knows_its_size, load_runnable
from vitedge.data.clip_frames import clips_as_frames
from vitedge.data.folders import ImageFile, check_readable
from vitedge.data.layouts import unlabelled_part
from vitedge.data.variety import calibration_warnings
from vitedge.export.foreign import foreign_bundle
from vitedge.measure.variants import Entry
from vitedge.models.foreign import ForeignModel
from vitedge.models.model import Model
from vitedge.passes.quantize import Quantize
from vitedge.pipeline.build import Pipeline, check_model_and_recipe
from vitedge.pipeline.recipe import Recipe, load_recipe
from vitedge.pipeline.run_folder import check_run_can_start, open_run
from vitedge.report.run_files import finish_run
from vitedge.report.shown import Results, shown
from vitedge.runtime.hashing import content_key
from vitedge.runtime.output_kinds import CLASSES
from vitedge.support.errors import InputError
from vitedge.support.progress import log, recorded_warnings
from vitedge.targets import Target, find_target
from vitedge.targets.harness import cpu_harness
from vitedge.targets.target import FLOAT_PRECISIONS

WITHOUT_IMAGES = Quantize(mode="dynamic", smoothing=False, bias_correction=False, float_layers=[])


@takes_options
def export_model(model: ModelLike, out: PathLike, **options: Unpack[ExportOptions]) -> Results:
    """Write `model` as a bundle in `out`, quantized if it is, and else in the target's float.

    "int8" and "fp8" run the recipe of that name on `calibration`. Without images, "int8" only
    rounds, which ONNX Runtime on a CPU alone allows.
    """
    command = command_line("export", export_model, model, {"out": out, **options})
    out, where = as_path(out), find_target(options["target"])
    precision = options["precision"] and options["precision"].lower()
    if precision in FLOAT_PRECISIONS:
        where = where.in_float(precision)
    elif precision:
        where.require(precision)
    given, images = Inputs.of(model, None, options), list[ImageFile]()
    check_run_can_start(out, given.spec.name, command, *given.folders)
    if given.calibration:
        images = clips_as_frames(unlabelled_part(given.calibration, "--calibration").read())
    source = load_runnable(given.spec)
    if isinstance(source, ForeignModel):
        if precision not in (None, source.precision) or images:
            raise InputError(f"{model} is exported as it is. Drop --precision and --calibration.")
        recipe = Recipe(source.precision)
    else:
        recipe = _recipe(source, precision, bool(images), where)
        check_model_and_recipe(source, recipe, where)
    check_readable(images, source.card.preprocessing)
    warnings = calibration_warnings(images)
    if unknown_rate_of(model):
        warnings.append(
            f"{model} rejects unknown images, and this export of it does not, as the test is "
            "fitted to each file. `vitedge compress` fits it again."
        )
    for warning in warnings:
        log.warning(warning)
    if source.card.stated_output is None and source.card.output_kind == CLASSES:
        log.info("Each image gets one class, by a softmax. If that is wrong, give --output.")
    warnings += given.check_framing(source.card, images, knows_its_size(source))
    inputs = source.identity(), recipe.record(), sorted(image.digest for image in images)
    with open_run(out, content_key("export", inputs, where.key()), command) as run:
        if earlier := run.finished():
            return shown(earlier)
        if isinstance(source, ForeignModel):
            with recorded_warnings() as of_file:
                artifact = foreign_bundle(source, run.bundle, where)
            warnings += of_file
        else:
            artifact = Pipeline(images, where).build(source, recipe, run.bundle)
        variant = Entry(recipe.name, "reference", artifact, run.relative(run.bundle)).unmeasured()
        results = Results.of_one(
            variant,
            model=given.spec.name,
            target=where.name,
            verdict=f"The {variant.precision.upper()} file is {variant.size_mb:.1f} MB; its "
            "accuracy and speed were not measured, which `vitedge evaluate` and "
            "`vitedge benchmark` do.",
            conditions=cpu_harness().conditions,
            warnings=warnings,
        )
        return finish_run(run, results, artifact.manifest.recipe, command)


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
    if target.best_mode != "dynamic" or model.network.is_traced:
        raise InputError(
            f"{precision.upper()} for {model.card.source.name} on {target.name} needs images to "
            "set its ranges. Give --calibration DIR."
        )
    return Recipe(precision, (WITHOUT_IMAGES,))
