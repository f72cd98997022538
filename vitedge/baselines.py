"""The CNNs that a compressed ViT is set beside, each in float and in INT8."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vitedge.data.folders import ImageFile
from vitedge.data.labels import class_indices
from vitedge.data.roles import Split
from vitedge.errors import InputError, VitedgeError
from vitedge.measure.comparison import Entry
from vitedge.models.adapting import set_size
from vitedge.models.loading import load_model, load_model_or_architecture
from vitedge.models.model import Model
from vitedge.models.wrapped import Wrapped
from vitedge.passes.ladder import smallest_size
from vitedge.passes.quantize import Quantize
from vitedge.passes.resize import Resize
from vitedge.passes.shrink import Shrink
from vitedge.pipeline import NO_TASK, build, check_plan
from vitedge.progress import log
from vitedge.recipe import Recipe, load_calibration
from vitedge.run_folder import RunFolder, free_name
from vitedge.targets import Target
from vitedge.training.heads import give_new_head
from vitedge.training.judging import Judge
from vitedge.training.probe import last_class_weights
from vitedge.training.settings import ClassWeights, Finetuning
from vitedge.training.supervised import default_mode, probe, settings_used, train_fully
from vitedge.training.task import Task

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
    """`why_unscored` is set if it can only be timed. One that `learns` is yet to be trained."""

    name: str
    model: Model
    why_unscored: str | None
    published_top1: float | None
    learns: bool


@dataclass(frozen=True)
class Care:
    """What the ViT was given, and so a baseline gets too: full training, and a search."""

    finetuning: Finetuning | None
    class_weights: ClassWeights
    judge: Judge | None


def care_for(source: Model, recipes: Sequence[Recipe], task: Task) -> Care:
    """Of a checkpoint's training nothing is known, so its baselines get the hardware's default."""
    card, settings = source.card, settings_used(source.card)
    if not (settings or card.probed_on) and default_mode() == "full":
        settings = Finetuning()
    passes = (step for recipe in recipes for step in recipe.passes)
    judge = next((step.judge(source, task) for step in passes if isinstance(step, Shrink)), None)
    return Care(settings, last_class_weights(card), judge)


def load_baselines(
    specs: Sequence[str], source: Model, split: Split, taken: list[str], target: Target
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
        given, _, weights = spec.partition("=")
        model = load_model_or_architecture(given, Path(weights).expanduser() if weights else None)
        model.require_classifier()
        check_plan(model, Recipe(given), target)
        why, learns = None, False
        if not model.card.source.pretrained:
            why = "Only timed, as the weights could not be downloaded."
        elif not _knows(model, split.score):
            learns = _prepare_to_learn(model, source, split)
            why = None if learns else "Only timed, not having been trained on these classes."
        if model.card.source.pretrained and not model.card.preprocessing.roi:
            roi = source.card.preprocessing.roi
            model.card.preprocessing = replace(model.card.preprocessing, roi=roi)
        is_published = source.card.synsets and not model.card.source.pretrained
        name = free_name(
            given.removeprefix("timm/"), [*taken, *(baseline.name for baseline in baselines)]
        )
        published = _published(given) if is_published else None
        baselines.append(Baseline(name, model, why, published, learns))
    return baselines


def build_baseline(
    baseline: Baseline,
    images: Sequence[ImageFile],
    target: Target,
    run: RunFolder,
    task: Task,
    care: Care | None,
) -> tuple[list[Entry], list[str]]:
    """Its entries at its own size and at the one that a search finds, and any warnings."""
    forms = [baseline]
    if baseline.learns:
        assert care
        forms = _trained(baseline, run, task, care)
    task = NO_TASK if baseline.why_unscored else task
    built = [_in_float_and_int8(form, images, target, run, task) for form in forms]
    return [each for some, _ in built for each in some], [t for _, some in built for t in some]


def _trained(baseline: Baseline, run: RunFolder, task: Task, care: Care) -> list[Baseline]:
    name, model = baseline.name, baseline.model
    log.info("Teaching %s these classes.", name)
    if run.variant(name).exists():
        model = load_model(run.variant(name))
    elif care.finetuning:
        train_fully(model, task, care.finetuning, name)
    else:
        probe(model, task, Finetuning(class_weights=care.class_weights))
    forms = [replace(baseline, model=model)]
    if care.judge and isinstance(model.network, Wrapped):
        size = smallest_size(model, care.judge)
        if size != model.card.preprocessing.size:
            smaller = copy.deepcopy(model)
            set_size(smaller, size)
            smaller.card.steps.append(Resize(size=size).record())
            probe(smaller, task, Finetuning(class_weights=care.class_weights))
            forms.append(replace(baseline, name=f"{name}@{max(size)}", model=smaller))
    return forms


def _in_float_and_int8(
    baseline: Baseline, images: Sequence[ImageFile], target: Target, run: RunFolder, task: Task
) -> tuple[list[Entry], list[str]]:
    def entry(recipe: Recipe, float_twin: str | None) -> Entry:
        is_trained = baseline.model.card.source.pretrained
        folder = run.variant(recipe.name) if is_trained else run.scratch(recipe.name)
        return Entry(
            name=recipe.name,
            role="baseline",
            artifact=build(baseline.model, recipe, images, target, folder, task),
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


def _knows(model: Model, images: Sequence[ImageFile]) -> bool:
    try:
        class_indices(images, model.card.labels, model.card.synsets)
    except InputError:
        return False
    return True


def _prepare_to_learn(model: Model, source: Model, split: Split) -> bool:
    """Give it the source's classes and framing, if there are images to teach it with."""
    labels, synsets = source.card.labels, source.card.synsets
    try:
        taught = sorted(set(class_indices(split.labelled, labels, synsets)))
        if len(taught) < 2 or not set(class_indices(split.score, labels, synsets)) <= set(taught):
            return False
        give_new_head(model, [labels[index] for index in taught])
    except InputError:
        return False
    model.card.synsets = synsets and [synsets[index] for index in taught]
    own, theirs = model.card.preprocessing, source.card.preprocessing
    model.card.preprocessing = replace(
        theirs.at_size(*own.size), mean=own.mean, std=own.std, interpolation=own.interpolation
    )
    return True


def _published(source: str) -> float | None:
    import timm

    config = timm.get_pretrained_cfg(source)
    return PUBLISHED_TOP1.get(f"{config.architecture}.{config.tag}") if config else None
