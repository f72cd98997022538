"""`finetune`: a model for the user's own classes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from vitedge.api.shared.arguments import Inputs, as_path, constraints_of, give_new_head
from vitedge.api.shared.flags import command_line, takes_options
from vitedge.api.shared.options import DataLike, FinetuneOptions, ModelLike, PathLike
from vitedge.data.classes import class_names, class_warnings
from vitedge.data.folders import check_readable
from vitedge.data.roles import Split, draw, hold_out_to_select, split_images
from vitedge.data.variety import scoring_warnings
from vitedge.export.onnx_file import check_exportable
from vitedge.measure.accuracy import metric_for
from vitedge.measure.budget import check_budget
from vitedge.measure.variants import Entry, data_used, measure_variants
from vitedge.measure.verdict import lone_verdict
from vitedge.models.model import Model
from vitedge.models.spec import ModelSpec
from vitedge.outputs.metrics import Metric
from vitedge.pipeline.build import Pipeline
from vitedge.pipeline.recipe import Recipe
from vitedge.pipeline.run_folder import KEY_VERSION, check_run_can_start, open_run
from vitedge.pipeline.unknown_images import FamiliarImages
from vitedge.report.run_files import finish_run
from vitedge.report.shown import Results, shown
from vitedge.runtime.hashing import content_key
from vitedge.support import defaults
from vitedge.support.allocator import keep_freed_memory
from vitedge.support.constraints import Constraints
from vitedge.support.errors import InputError
from vitedge.support.progress import log
from vitedge.support.settings import parse, read_yaml
from vitedge.targets.harness import cpu_harness
from vitedge.training.class_weights import check_class_weights
from vitedge.training.distributed import on_rank_zero
from vitedge.training.linear_probe import small_class_warning
from vitedge.training.settings import Finetuning
from vitedge.training.supervised import default_mode, probe, train_fully
from vitedge.training.task import Task
from vitedge.training.threshold import check_gate

MODES = ("auto", "probe", "full")


@on_rank_zero
@takes_options
def finetune(
    model: ModelLike, data: DataLike, out: PathLike, **options: Unpack[FinetuneOptions]
) -> Results:
    """Teach `model` the classes in `data`, score it, and write `out`.

    `training` holds further settings, or names a YAML file of them. A missed `max_escape` is no
    error: see `budget.met` in the results.
    """
    command = command_line("finetune", finetune, model, {"data": data, "out": out, **options})
    out, settings = as_path(out), _settings(options)
    mode = _mode(options["mode"], settings)
    constraints, harness = constraints_of(options, model), cpu_harness(options["threads"])
    given = Inputs.of(model, data, options, learns=True)
    spec = given.spec
    check_run_can_start(out, spec.name, command, *given.folders)
    keep_freed_memory()
    columns = options["label_column"], spec.output
    split = split_images(given.data(), None, options["group_by"], False, *columns)
    if not (split.labelled and all(image.class_name for image in split.score)):
        raise InputError(
            "Fine-tuning needs a label for each image. Give class folders, or a table."
        )
    names = _in_order(class_names(split), spec, given.target_names())
    check_class_weights(settings.class_weights, names)
    source = spec.load_as_given()
    check_exportable(source)
    give_new_head(source, names, split, spec)
    metric = metric_for(source.card, split.score, options["metric"])
    _check_output(source, settings, metric)
    check_readable([*split.score, *split.fit], source.card.preprocessing)
    warnings = given.check_framing(source.card, split.score)
    rate = constraints.reject_unknown
    familiar = FamiliarImages(split.labelled, rate, harness.target) if rate else None
    warnings += _check_images(source, split, mode, constraints, familiar)
    scored = sorted((image.digest, image.class_name) for image in split.score)
    inputs = source.identity(), split.key(), scored, settings, constraints.key()
    key = content_key(mode, KEY_VERSION, inputs, harness.conditions.key(), *metric.key())
    with open_run(out, key, command) as run:
        if earlier := run.finished():
            return shown(earlier)
        task = Task(split.labelled, constraints, run.workspace, metric)
        if not run.bundle.exists() and mode == "probe":
            probe(source, task, settings)
        elif not run.bundle.exists():
            train_fully(source, task, settings, "finetune")
        artifact = Pipeline(split.fit, harness.target, task).build(source, Recipe(mode), run.bundle)
        del source
        if familiar:
            artifact, of_test = familiar.add_test(mode, artifact)
            warnings += [each for each in of_test if each not in warnings]
        entry = Entry(mode, "reference", artifact, run.relative(run.bundle))
        # In the order of `compress`, which then finds these answers cached.
        measured = measure_variants([entry], draw(split.score, None), harness, metric)
        [variant] = measured.variants
        budget = check_budget(variant, constraints)
        results = Results.of_one(
            variant,
            model=spec.name,
            verdict=lone_verdict(variant, len(split.score), budget),
            budget=budget,
            conditions=measured.conditions,
            timed_runs=defaults.TIMED_RUNS,
            data=data_used(split, split.score, len(split.fit)),
            warnings=warnings + measured.warnings,
        )
        return finish_run(run, results, artifact.manifest.recipe, command)


def _settings(options: Mapping[str, Any]) -> Finetuning:
    training, keys = options["training"], ("epochs", "batch_size", "learning_rate", "seed")
    written: Any = dict(training) if isinstance(training, Mapping) else {}
    if isinstance(training, PathLike):
        if not (path := as_path(training)).is_file():
            raise InputError(f"--training {path} is not a file. Give a YAML file of settings.")
        written = read_yaml(path) or {}
        parse(Finetuning, written, str(path))
    given = {key: options[key] for key in keys if options[key] is not None}
    return parse(Finetuning, written | given, "The training settings")


def _mode(mode: str, settings: Finetuning) -> str:
    if mode not in MODES:
        raise InputError(f"--mode {mode} is not available. Use {', '.join(MODES)}.")
    for_full = sorted(settings.model_fields_set - {"class_weights", "seed"})
    if mode == "probe" and for_full:
        raise InputError(f"A probe is solved at once, and has no `{for_full[0]}`. Use --mode full.")
    return mode if mode != "auto" else "full" if for_full else default_mode()


def _in_order(names: list[str], spec: ModelSpec, targets: list[str]) -> list[str]:
    """That of --labels, or else that of a data set's targets."""
    if (listed := spec.label_names()) is None or (len(listed) == 1 and len(targets) == 2):
        return targets if set(targets) == set(names) else names
    origin = spec.labels if isinstance(spec.labels, Path) else "`labels`"
    if odd := sorted(set(listed) ^ set(names)):
        raise InputError(
            f"The class '{odd[0]}' is {'not in' if odd[0] in names else 'only in'} {origin}. Here "
            "--labels orders the new outputs, so list exactly the classes in --data."
        )
    return listed


def _check_output(model: Model, settings: Finetuning, metric: Metric) -> None:
    if isinstance(settings.class_weights, dict):
        model.card.require_one_class("A weight for each class")
    if not metric.needs_labels:
        raise InputError("Fine-tuning is meant to change the embeddings. Give --metric recall@1.")


def _check_images(
    model: Model, split: Split, mode: str, constraints: Constraints, familiar: FamiliarImages | None
) -> list[str]:
    """Give the warnings, which are also logged now."""
    card = model.card
    if mode == "full":
        fit, _ = hold_out_to_select(split.labelled)
        card = card.model_copy(update={"trained_on": [image.digest for image in fit]})
    check_gate(card, split.labelled, constraints)
    log.info(split.description)
    warnings = class_warnings(split) + small_class_warning(split.labelled, card)
    warnings += scoring_warnings(split.score)
    warnings += familiar.check(card.trained_on) if familiar else []
    for warning in warnings:
        log.warning(warning)
    return split.warnings + warnings
