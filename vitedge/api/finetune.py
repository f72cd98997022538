"""`finetune`: a model for the user's own classes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from vitedge.api.arguments import as_path, constraints_of, model_spec
from vitedge.api.flags import command_line, takes_options
from vitedge.api.options import FinetuneOptions, PathLike
from vitedge.data.classes import class_names, class_warnings
from vitedge.data.folders import check_readable
from vitedge.data.roles import Split, draw, hold_out_to_select, split_images
from vitedge.data.variety import scoring_warnings
from vitedge.export.onnx_file import check_exportable
from vitedge.measure.budget import check_budget
from vitedge.measure.results import Results
from vitedge.measure.variants import Entry, data_used, measure_variants
from vitedge.measure.verdict import lone_verdict
from vitedge.models.framing import MAX_SIDE, Framing
from vitedge.models.labels import read_labels
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.pipeline.build import Pipeline
from vitedge.pipeline.recipe import Recipe
from vitedge.pipeline.run_folder import KEY_VERSION, check_run_can_start, open_run
from vitedge.report.run_files import finish_run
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
    model: PathLike, data: PathLike, out: PathLike, **options: Unpack[FinetuneOptions]
) -> Results:
    """Teach `model` the classes in `data`, score it, and write `out`.

    `training` holds further settings, or names a YAML file of them. A missed `max_escape` is no
    error: see `budget.met` in the results.
    """
    command = command_line("finetune", finetune, model, {"data": data, "out": out, **options})
    data, out, spec = as_path(data), as_path(out), model_spec(model, options)
    settings = _settings(options)
    mode = _mode(options["mode"], settings)
    constraints, harness = constraints_of(options), cpu_harness(options["threads"])
    check_run_can_start(out, spec.name, command, data)
    keep_freed_memory()
    split = split_images(data, group_by=options["group_by"], label_column=options["label_column"])
    names = _in_order(class_names(split), spec.labels)
    check_class_weights(settings.class_weights, names)
    source = load_model(model, spec.weights)
    _prepare(source, names, spec.framing.for_new_classes(), options["size"])
    check_readable([*split.score, *split.fit], source.card.preprocessing)
    warnings = _check_images(source, split, mode, constraints)

    scored = sorted((image.digest, image.class_name) for image in split.score)
    inputs = source.identity(), split.key(), scored, settings, constraints.key()
    key = content_key(mode, KEY_VERSION, inputs, harness.conditions.key())
    with open_run(out, key, command) as run:
        if results := run.finished():
            return results
        task = Task(split.labelled, constraints, run.workspace)
        if not run.bundle.exists() and mode == "probe":
            probe(source, task, settings)
        elif not run.bundle.exists():
            train_fully(source, task, settings, "finetune")
        artifact = Pipeline(split.fit, harness.target, task).build(source, Recipe(mode), run.bundle)
        del source
        entry = Entry(mode, "reference", artifact, run.relative(run.bundle))
        # In the order of `compress`, which then finds these answers cached.
        measured = measure_variants([entry], draw(split.score, None), harness)
        [variant] = measured.variants
        budget = check_budget(variant, constraints)
        results = Results.of_one(
            variant,
            model=str(model),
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


def _in_order(names: list[str], labels: Path | None) -> list[str]:
    listed = read_labels(labels) if labels else names
    if odd := sorted(set(listed) ^ set(names)):
        raise InputError(
            f"The class '{odd[0]}' is {'not in' if odd[0] in names else 'only in'} {labels}. Here "
            "--labels orders the new outputs, so list exactly the classes in --data."
        )
    return listed


def _prepare(
    model: Model, names: list[str], framing: Framing, size: int | tuple[int, int] | None
) -> None:
    check_exportable(model)
    model.reset_head(names)
    model.card.preprocessing = framing.applied_to(model.card.preprocessing)
    if size is not None:
        height, width = (size, size) if isinstance(size, int) else size
        if not 1 <= min(height, width) <= max(height, width) <= MAX_SIDE:
            raise InputError(f"--size is out of range. Give sides of 1 to {MAX_SIDE} px.")
        model.resize((height, width))


def _check_images(model: Model, split: Split, mode: str, constraints: Constraints) -> list[str]:
    """Give the warnings, which are also logged now."""
    card = model.card
    if mode == "full":
        fit, _ = hold_out_to_select(split.labelled)
        card = card.model_copy(update={"trained_on": [image.digest for image in fit]})
    check_gate(card, split.labelled, constraints)
    log.info(split.description)
    warnings = class_warnings(split) + small_class_warning(split.labelled, card)
    warnings += scoring_warnings(split.score)
    for warning in warnings:
        log.warning(warning)
    return split.warnings + warnings
