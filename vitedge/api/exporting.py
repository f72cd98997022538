"""`export`: a bundle, with nothing measured."""

from collections.abc import Sequence

from vitedge import defaults
from vitedge.api.adapting import given_model
from vitedge.api.arguments import PathLike, as_path
from vitedge.api.repeating import command_line
from vitedge.data.folders import check_readable, require_folder, unlabelled_images
from vitedge.data.stills import as_stills
from vitedge.errors import InputError
from vitedge.files import content_key
from vitedge.measure.comparison import Entry
from vitedge.measure.results import Results
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.passes.quantize import Quantize
from vitedge.pipeline import build, check_plan
from vitedge.recipe import Recipe, load_recipe
from vitedge.run_folder import check_out, open_run
from vitedge.targets import Target, find_target
from vitedge.targets.bench import this_cpu
from vitedge.targets.target import FLOAT_PRECISIONS
from vitedge.version import __version__

WITHOUT_IMAGES = Quantize(mode="dynamic", smoothing=False, bias_correction=False, float_layers=[])


def export_model(
    model: PathLike,
    out: PathLike,
    *,
    target: str = defaults.TARGET,
    precision: str | None = None,
    calibration: PathLike | None = None,
    weights: PathLike | None = None,
    labels: PathLike | None = None,
    roi: Sequence[float] | None = None,
    resize: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Results:
    """Write `model` as a bundle in `out`, quantized if it is, and else in the target's float.

    "int8" and "fp8" run the recipe of that name on `calibration`. Without images, "int8" only
    rounds, which ONNX Runtime on a CPU alone allows.
    """
    command = command_line(export_model, locals())
    out, calibration = as_path(out), as_path(calibration)
    where = find_target(target)
    precision = precision and precision.lower()
    if precision in FLOAT_PRECISIONS:
        where = where.in_float(precision)
    elif precision:
        where.require(precision)
    check_out(out, calibration)
    images = []
    if calibration:
        require_folder(calibration, "--calibration")
        images = as_stills(unlabelled_images(calibration))
    source = given_model(model, weights, labels, roi, resize, mean, std).load()
    plan = _recipe(source, precision, bool(images), where)
    check_plan(source, plan, where)
    check_readable(images, source.card.preprocessing)

    digests = sorted(image.digest for image in images)
    key = content_key("export", __version__, source.identity(), plan.record(), digests, where.key())
    with open_run(out, key) as run:
        if results := run.finished():
            return results
        artifact = build(source, plan, images, where, run.bundle)
        variant = Entry(plan.name, "reference", artifact, run.relative(run.bundle)).unmeasured()
        results = Results(
            model=str(model),
            target=where.name,
            verdict=f"The {variant.precision.upper()} file is {variant.size_mb:.1f} MB; its "
            "accuracy and speed were not measured, which `vitedge evaluate` and "
            "`vitedge benchmark` do.",
            reference=plan.name,
            chosen=plan.name,
            recommended=plan.name,
            variants=[variant],
            conditions=this_cpu().conditions,
        )
        return run.finish(results, artifact.manifest.recipe, command)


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
    if target.best_mode != "dynamic" or not isinstance(model.network, ViT):
        raise InputError(
            f"{precision.upper()} for {model.card.source.name} on {target.name} needs images to "
            "set its ranges. Give --calibration DIR."
        )
    return Recipe(precision, (WITHOUT_IMAGES,))
