"""The CNNs that a compressed ViT is set beside, each in float and in INT8."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vitedge.data.folders import ImageFile
from vitedge.data.labels import class_indices
from vitedge.errors import InputError, VitedgeError
from vitedge.measure.comparison import Entry
from vitedge.models.loading import load_model_or_architecture
from vitedge.models.model import Model
from vitedge.passes.quantize import Quantize
from vitedge.pipeline import build, check_plan
from vitedge.progress import log
from vitedge.recipe import Recipe, load_calibration
from vitedge.run_folder import RunFolder
from vitedge.targets import Target

# ImageNet-1k top-1 at the training size, from timm's results-imagenet.csv. A bare name means the
# weights that timm loads by default.
PUBLISHED_TOP1 = {
    "efficientnet_b0.ra_in1k": 77.70,
    "efficientnet_b2.ra_in1k": 79.32,
    "efficientnet_b3.ra2_in1k": 81.47,
    "efficientnet_b4.ra2_in1k": 82.66,
    "mobilenetv2_100.ra_in1k": 72.91,
    "mobilenetv3_large_100.ra_in1k": 75.78,
    "mobilenetv3_small_100.lamb_in1k": 67.64,
    "mobilenetv4_conv_medium.e500_r224_in1k": 79.09,
    "mobilenetv4_conv_medium.e500_r256_in1k": 79.92,
    "mobilenetv4_conv_small.e2400_r224_in1k": 73.76,
    "resnet50.a1_in1k": 80.38,
    "tf_efficientnet_lite0.in1k": 74.85,
    "tf_efficientnet_lite1.in1k": 76.67,
    "tf_efficientnet_lite2.in1k": 77.47,
}


@dataclass(frozen=True)
class Baseline:
    """`why_unscored` is set if it can only be timed."""

    name: str
    model: Model
    why_unscored: str | None
    published_top1: float | None


def load_baselines(
    specs: Sequence[str],
    images: Sequence[ImageFile],
    is_imagenet: bool,
    taken: list[str],
    target: Target,
) -> list[Baseline]:
    """Each spec is NAME or NAME=WEIGHTS_FILE. The single spec `none` means no baselines."""
    specs = [specs] if isinstance(specs, str) else specs
    if "none" in specs:
        if set(specs) != {"none"}:
            raise InputError(
                "--baseline none cannot go with other baselines. Give one or the other."
            )
        return []
    baselines: list[Baseline] = []
    for spec in dict.fromkeys(specs):
        source, _, weights = spec.partition("=")
        model = load_model_or_architecture(source, Path(weights).expanduser() if weights else None)
        model.require_classifier()
        check_plan(model, Recipe(source), target)
        why = _why_unscored(model, images)
        published = _published(source) if is_imagenet and not model.card.source.pretrained else None
        name = _free_name(source, [*taken, *(baseline.name for baseline in baselines)])
        baselines.append(Baseline(name, model, why, published))
    return baselines


def build_baseline(
    baseline: Baseline, images: Sequence[ImageFile], target: Target, run: RunFolder
) -> tuple[list[Entry], list[str]]:
    """Its float and INT8 entries, and a warning if INT8 could not be made."""

    def entry(recipe: Recipe, float_twin: str | None) -> Entry:
        is_trained = baseline.model.card.source.pretrained
        folder = run.variant(recipe.name) if is_trained else run.scratch(recipe.name)
        return Entry(
            name=recipe.name,
            role="baseline",
            artifact=build(baseline.model, recipe, images, target, folder),
            bundle=run.relative(folder) if is_trained else None,
            scored=baseline.why_unscored is None,
            published_top1=None if float_twin else baseline.published_top1,
            float_twin=float_twin,
            note=baseline.why_unscored,
        )

    entries = [entry(Recipe(baseline.name), None)]
    if baseline.model.scheme or "int8" not in target.precisions:
        return entries, []
    calibration = load_calibration("cnn")
    if baseline.why_unscored:
        calibration = calibration.model_copy(update={"images": 4})  # ranges do not change the time
    try:
        int8 = Recipe(f"{baseline.name}-int8", (Quantize(),), calibration)
        return [*entries, entry(int8, baseline.name)], []
    except VitedgeError as error:
        log.warning("%s has no INT8 row.", baseline.name)
        return entries, [f"{baseline.name} has no INT8 row. {error}"]


def _why_unscored(model: Model, images: Sequence[ImageFile]) -> str | None:
    if not model.card.source.pretrained:
        return "Only timed, as the weights could not be downloaded."
    try:
        class_indices(images, model.card.labels, model.card.synsets)
    except InputError:
        return "Only timed, not having been trained on these classes."
    return None


def _published(source: str) -> float | None:
    import timm

    config = timm.get_pretrained_cfg(source)
    return PUBLISHED_TOP1.get(f"{config.architecture}.{config.tag}") if config else None


def _free_name(source: str, taken: list[str]) -> str:
    """A name that is also safe as a folder's."""
    stem = re.sub(r"[^\w.-]+", "-", source.removeprefix("timm/")).strip(".-")[-80:] or "baseline"
    used = {*taken, *(f"{name}-int8" for name in taken)}
    names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, 2 * len(used) + 2))
    return next(name for name in names if not used & {name, f"{name}-int8"})
