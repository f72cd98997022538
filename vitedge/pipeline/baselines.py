"""The CNNs that a compressed ViT is set beside, each in float and in INT8."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vitedge.data.folders import ImageFile
from vitedge.data.roles import Split
from vitedge.deploy.artifact import open_artifact
from vitedge.deploy.targets import Target
from vitedge.measure.variants import Entry
from vitedge.models.card import Card, public_name
from vitedge.models.foreign import ForeignModel, load_foreign
from vitedge.models.framing import flag_values
from vitedge.models.loading import ONLY_LAST_STAGE, load_model
from vitedge.models.model import CHECKPOINT_FOLDER, Model
from vitedge.models.spec import ModelSpec, is_onnx_file
from vitedge.passes.quantize import Quantize
from vitedge.pipeline.build import build_bundle, check_model_and_recipe
from vitedge.pipeline.recipe import Recipe, load_calibration
from vitedge.pipeline.run_folder import RunFolder, free_name
from vitedge.runtime.manifest import find_bundle
from vitedge.support import defaults
from vitedge.support.messages import InputError, VitedgeError, log
from vitedge.support.settings import read_yaml
from vitedge.tasks.metrics import TOP_1, Metric
from vitedge.training.features import is_open, settle_framing
from vitedge.training.heads import last_class_weights
from vitedge.training.problem import Problem
from vitedge.training.settings import Effort
from vitedge.training.teach import default_mode, effort_used, finetune


@dataclass(frozen=True)
class Baseline:
    """`why_unscored` is set if it can only be timed. One that `learns` is yet to be trained.

    One that a race can teach has the name that it loads by as its `student`.
    """

    name: str
    model: Model | ForeignModel
    why_unscored: str | None
    published_top1: float | None = None
    learns: bool = False
    student: str | None = None

    def identity(self) -> str:
        return self.model.identity()


def effort_like(source: Model) -> Effort:
    """What the ViT was given. If that is unknown, its baselines get the hardware's default."""
    card = source.card
    if effort := effort_used(card):
        return effort
    is_probe = card.probed_on or default_mode() == "probe"
    return Effort(blocks=0, class_weights=last_class_weights(card)) if is_probe else Effort()


def load_baselines(
    specs: Sequence[str],
    source: Model,
    split: Split,
    taken: list[str],
    target: Target,
    metric: Metric = TOP_1,
) -> list[Baseline]:
    """Each spec is NAME or NAME=WEIGHTS_FILE. The single spec `none` means no baselines."""
    specs = source.card.task.baselines if tuple(specs) == defaults.BASELINES else specs
    if set(specs) == {"none"}:
        return []
    if "none" in specs:
        raise InputError("--baseline none cannot go with other baselines. Give one or the other.")
    baselines: list[Baseline] = []
    for spec in map(str, dict.fromkeys(specs)):
        names = [*taken, *(each.name for each in baselines)]
        if foreign := _foreign(spec, source):
            name = free_name(Path(foreign.card.source.name).stem, names)
            is_scored = metric.needs_labels and _knows(foreign.card, source.card, split.score)
            why = None if is_scored else "Only timed, as its outputs are not those of this task."
            baselines.append(Baseline(name, foreign, why))
            continue
        given, _, weights = spec.partition("=")
        named = ModelSpec(given, Path(weights).expanduser() if weights else None).with_recorded()
        model = named.load(or_architecture=True)
        if not source.card.task.learns:
            model.reset_head(source.card.labels, source.card.output_kind)
            model.card.frame_like(source.card)
            model.card.framing_is_assumed = False
        elif source.card.labels:
            model.require_classifier()
        elif model.card.labels:
            model.reset_head([], source.card.output_kind)
        check_model_and_recipe(model, Recipe(given), target)
        why, learns = None, False
        if not model.card.source.pretrained:
            why = "Only timed, as the weights could not be downloaded."
        elif not metric.needs_labels:
            why = "Only timed, as its embeddings cannot be compared with the original's."
        elif not _knows(model.card, source.card, split.score):
            learns = _prepare_to_learn(model, source, split)
            why = None if learns else "Only timed, not having been trained on these classes."
        if model.card.source.pretrained:
            model.card.take_region(source.card)
        is_published = metric == TOP_1 and source.card.synsets and not model.card.source.pretrained
        if not (why or learns):
            if split.labelled and is_open(model, named.framing):
                settle_framing(model, named.framing, split.labelled)
            named.warn_of_assumed(model.card, model.knows_its_size)
        name = free_name(public_name(given).removeprefix("timm/"), names)
        published = _published(given) if is_published else None
        may_race = model.card.source.pretrained and not weights and (learns or why)
        baselines.append(Baseline(name, model, why, published, learns, given if may_race else None))
    return baselines


def _foreign(spec: str, source: Model) -> ForeignModel | None:
    """A bare file is taken for the original's kin. Its bundle says what it is."""
    if (bundle := find_bundle(spec)) and not (bundle / CHECKPOINT_FOLDER).is_dir():
        artifact = open_artifact(bundle)
        if artifact.inner:
            log.warning(ONLY_LAST_STAGE, bundle)
        model = load_foreign(artifact.model_file)
        model.card = Card.model_validate(artifact.manifest.model_dump())
        return model
    if not is_onnx_file(spec):
        return None
    size, theirs = source.card.preprocessing.size, source.card
    model = load_foreign(Path(spec).expanduser(), usual_size=size)
    ours = model.card
    ours.preprocessing = theirs.preprocessing.at_size(*ours.preprocessing.size)
    if not theirs.labels or ours.task.head_width(ours.labels) == source.width:
        ours.labels = theirs.labels
        ours.synsets = theirs.synsets
        ours.output_kind = theirs.output_kind
    log.warning(
        "%s is taken to have the original's classes and preprocessing: %s. If it has others, give "
        "them to `vitedge export %s`, and that bundle as the --baseline.",
        *(spec, " ".join(f"--{x} {y}" for x, y in flag_values(ours.preprocessing).items()), spec),
    )
    return model


def build_baseline(
    baseline: Baseline,
    problem: Problem,
    run: RunFolder,
    effort: Effort,
    has_time: Callable[[], bool] = lambda: True,
) -> Iterator[Entry]:
    """In float and, if it `has_time`, in INT8. One that learns is taught with that `effort`."""
    name, model = baseline.name, baseline.model
    if baseline.learns and isinstance(model, Model):
        log.info("Teaching %s these classes.", name)
        if run.variant(name).exists():
            baseline = replace(baseline, model=load_model(run.variant(name)))
        else:
            finetune(model, problem, effort, name)
    yield _entry(baseline, Recipe(name), problem, run)
    if isinstance(model, ForeignModel) or model.scheme or "int8" not in problem.target.precisions:
        return
    try:
        if not has_time():
            raise VitedgeError("No time was left for it.")
        yield _entry(baseline, _int8_recipe(baseline), problem, run)
    except VitedgeError as error:
        log.warning("%s has no INT8 row. %s", name, error)


def _entry(baseline: Baseline, recipe: Recipe, problem: Problem, run: RunFolder) -> Entry:
    is_trained = baseline.model.card.source.pretrained
    folder = run.variant(recipe.name) if is_trained else run.scratch(recipe.name)
    return Entry(
        name=recipe.name,
        role="baseline",
        artifact=build_bundle(problem, baseline.model, recipe, folder),
        bundle=run.relative(folder) if is_trained else None,
        scored=baseline.why_unscored is None,
        published_top1=None if recipe.passes else baseline.published_top1,
        float_twin=baseline.name if recipe.passes else None,
        note=baseline.why_unscored,
    )


def _int8_recipe(baseline: Baseline) -> Recipe:
    calibration, step = load_calibration("cnn"), Quantize()
    if baseline.why_unscored:
        # It is only timed: its ranges do not matter, and its sensitivities would mean nothing.
        calibration = calibration.model_copy(update={"images": 4})
        step = step.model_copy(update={"float_layers": []})
    return Recipe(f"{baseline.name}-int8", (step,), calibration)


def _knows(ours: Card, theirs: Card, images: Sequence[ImageFile]) -> bool:
    if "other classes" not in ours.task.supports & theirs.task.supports:
        return ours.has_classes_of(theirs)
    try:
        ours.truth(images)
    except InputError:
        return False
    return True


def _prepare_to_learn(model: Model, source: Model, split: Split) -> bool:
    """Give it the source's classes and framing, if there are images to teach it with."""
    labels, synsets = source.card.labels, source.card.synsets
    try:
        sides = split.labelled, split.score
        taught, scored = (source.card.labels_shown(source.card.truth(side)) for side in sides)
        if len(taught) < min(2, len(labels)) or not set(scored) <= set(taught):
            return False
        if "other classes" not in source.card.task.supports:
            taught = list(range(len(labels)))
        model.take_task_of(source, [labels[index] for index in taught])
    except InputError:
        return False
    model.card.synsets = synsets and [synsets[index] for index in taught]
    model.card.frame_like(source.card)
    return True


def _published(source: str) -> float | None:
    """A bare name means the weights that timm loads by default."""
    import timm

    config = timm.get_pretrained_cfg(source)
    published: dict[str, float] = read_yaml(Path(__file__).with_name("published_top1.yaml"))
    return published.get(f"{config.architecture}.{config.tag}") if config else None
