"""`export`: a bundle, with nothing measured."""

from vitedge import defaults
from vitedge.api.arguments import PathLike, as_path
from vitedge.data.folders import check_readable, require_folder, unlabelled_images
from vitedge.errors import InputError
from vitedge.export.onnx_file import check_exportable
from vitedge.files import content_key
from vitedge.measure.comparison import Entry
from vitedge.measure.results import Results
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.passes.quantize import Quantize
from vitedge.pipeline import build
from vitedge.recipe import Recipe, load_recipe
from vitedge.run_folder import check_out, open_run
from vitedge.targets import find_target
from vitedge.version import __version__

PRECISIONS = ("fp32", "int8")
WITHOUT_IMAGES = Quantize(mode="dynamic", smoothing=False, bias_correction=False, float_layers=[])


def export_model(
    model: PathLike,
    out: PathLike,
    *,
    target: str = defaults.TARGET,
    precision: str | None = None,
    calibration: PathLike | None = None,
    weights: PathLike | None = None,
) -> Results:
    """Write `model` as a bundle in `out`, by default at the precision that it has.

    "int8" runs the recipe of that name if `calibration` images are given, and else only rounds.
    """
    out, calibration = as_path(out), as_path(calibration)
    where = find_target(target)
    precision = precision and precision.lower()
    if precision not in (None, *PRECISIONS):
        raise InputError(
            f"The target {target} has no precision '{precision}'. Use {' or '.join(PRECISIONS)}."
        )
    check_out(out, calibration)
    images = []
    if calibration:
        require_folder(calibration, "--calibration")
        images = unlabelled_images(calibration)
    source = load_model(model, as_path(weights))
    source.require_classifier()
    if precision == "fp32":
        source.dequantize()
    check_exportable(source)
    plan = _recipe(source, precision or source.precision, bool(images))
    check_readable(images)

    digests = sorted(image.digest for image in images)
    key = content_key("export", __version__, source.identity(), plan.record(), digests, where.name)
    with open_run(out, key) as run:
        if results := run.finished():
            return results
        artifact = build(source, plan, images, where, run.bundle)
        variant = Entry(plan.name, "reference", artifact, run.relative(run.bundle)).unmeasured()
        results = Results(
            model=str(model),
            verdict=f"The {variant.precision.upper()} file is {variant.size_mb:.1f} MB; its "
            "accuracy and speed were not measured, which `vitedge evaluate` and "
            "`vitedge benchmark` do.",
            reference=plan.name,
            chosen=plan.name,
            recommended=plan.name,
            variants=[variant],
            conditions=where.conditions(None),
        )
        return run.finish(results, artifact.manifest.recipe)


def _recipe(model: Model, precision: str, has_images: bool) -> Recipe:
    if precision == model.precision:
        if has_images:
            raise InputError(
                "--calibration serves only to quantize a float model. Drop it, or give a float "
                "model and --precision int8."
            )
        return Recipe(precision)
    if has_images:
        return load_recipe("int8")
    if not isinstance(model.network, ViT):
        raise InputError(
            f"INT8 for {model.card.source.name} needs images to set its ranges. "
            "Give --calibration DIR."
        )
    return Recipe(precision, (WITHOUT_IMAGES,))
