"""`finetune`: a model for the user's own classes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vitedge import defaults
from vitedge.api.arguments import PathLike, as_path, check_counts
from vitedge.api.repeating import command_line
from vitedge.data.classes import class_names, class_warnings
from vitedge.data.folders import check_readable
from vitedge.data.roles import Split, draw, hold_out_to_select, scoring_digest, split_images
from vitedge.demands import Demands
from vitedge.errors import InputError
from vitedge.export.onnx_file import check_exportable
from vitedge.files import content_key
from vitedge.heap import keep_freed_memory
from vitedge.measure.comparison import Comparison, Entry, compare
from vitedge.measure.results import DataUsed, Results
from vitedge.measure.verdict import judge_budget, lone_verdict
from vitedge.models.adapting import MAX_SIDE, Framing, read_labels, set_size
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.pipeline import build
from vitedge.progress import log
from vitedge.recipe import Recipe
from vitedge.run_folder import check_out, open_run
from vitedge.settings import parse, read_yaml
from vitedge.targets.bench import this_cpu
from vitedge.training.heads import give_new_head
from vitedge.training.probe import thin_class_warning
from vitedge.training.scores import check_class_weights
from vitedge.training.settings import Finetuning
from vitedge.training.supervised import default_mode, probe, train_fully
from vitedge.training.task import Task
from vitedge.training.team import shared_with_helpers
from vitedge.training.threshold import check_gate
from vitedge.version import __version__

MODES = ("auto", "probe", "full")


@shared_with_helpers
def finetune(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    mode: str = "auto",
    size: int | tuple[int, int] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    seed: int | None = None,
    training: PathLike | Mapping[str, Any] | None = None,
    group_by: str | None = None,
    ok_class: str | None = None,
    max_escape: float | None = None,
    threads: int | None = None,
    weights: PathLike | None = None,
    labels: PathLike | None = None,
    roi: Sequence[float] | None = None,
    resize: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Results:
    """Teach `model` the classes in `data`, score it, and write `out`.

    `training` holds further settings, or names a YAML file of them. A missed `max_escape` is no
    error: see `budget.met` in the results.
    """
    command = command_line(finetune, locals())
    data, out = as_path(data), as_path(out)
    check_counts(threads=threads)
    flags = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate}
    settings = _settings(training, flags | {"seed": seed})
    mode = _mode(mode, settings)
    # Nothing is cropped: what tells the user's classes apart may sit at an edge.
    framing = Framing(roi, resize or "squash", mean, std)
    demands = Demands(ok_class=ok_class, max_escape=max_escape)
    bench = this_cpu(threads)
    check_out(out, data)
    keep_freed_memory()
    split = split_images(data, group_by=group_by)
    names = _in_order(class_names(split), as_path(labels))
    check_class_weights(settings.class_weights, names)
    source = load_model(model, as_path(weights))
    _prepare(source, names, framing, size)
    check_readable([*split.score, *split.fit], source.card.preprocessing)
    warnings = _check_images(source, split, mode, demands)

    scored = sorted((image.digest, image.class_name) for image in split.score)
    inputs = source.identity(), split.key(), scored, settings, demands
    with open_run(out, content_key(mode, __version__, inputs, bench.conditions.key())) as run:
        if results := run.finished():
            return results
        task = Task(split.labelled, demands, run.workspace)
        if not run.bundle.exists() and mode == "probe":
            probe(source, task, settings)
        elif not run.bundle.exists():
            train_fully(source, task, settings, "finetune")
        artifact = build(source, Recipe(mode), split.fit, bench.target, run.bundle, task)
        del source
        entry = Entry(mode, "reference", artifact, run.relative(run.bundle))
        # In the order of `compress`, which then finds these answers cached.
        comparison = compare([entry], draw(split.score, None), bench)
        results = _results(str(model), comparison, split, demands, warnings)
        return run.finish(results, artifact.manifest.recipe, command)


def _settings(training: PathLike | Mapping[str, Any] | None, flags: dict[str, Any]) -> Finetuning:
    written: Any = dict(training) if isinstance(training, Mapping) else {}
    if isinstance(training, PathLike):
        if not (path := as_path(training)).is_file():
            raise InputError(f"--training {path} is not a file. Give a YAML file of settings.")
        written = read_yaml(path) or {}
        parse(Finetuning, written, str(path))
    given = {key: value for key, value in flags.items() if value is not None}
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
            "--labels orders the new outputs, so list exactly the class folders."
        )
    return listed


def _prepare(
    model: Model, names: list[str], framing: Framing, size: int | tuple[int, int] | None
) -> None:
    check_exportable(model)
    give_new_head(model, names)
    model.card.preprocessing = framing.applied_to(model.card.preprocessing)
    if size is not None:
        height, width = (size, size) if isinstance(size, int) else size
        if not 1 <= min(height, width) <= max(height, width) <= MAX_SIDE:
            raise InputError(f"--size is out of range. Give sides of 1 to {MAX_SIDE} px.")
        set_size(model, (height, width))


def _check_images(model: Model, split: Split, mode: str, demands: Demands) -> list[str]:
    """Give the warnings, which are also logged now."""
    card = model.card
    if mode == "full":
        fit, _ = hold_out_to_select(split.labelled)
        card = card.model_copy(update={"trained_on": [image.digest for image in fit]})
    check_gate(card, split.labelled, demands)
    log.info(split.description)
    warnings = [*split.warnings, *class_warnings(split), *thin_class_warning(split.labelled, card)]
    for warning in warnings:
        log.warning(warning)
    return warnings


def _results(
    model: str, comparison: Comparison, split: Split, demands: Demands, warnings: list[str]
) -> Results:
    [variant] = comparison.variants
    budget = judge_budget(variant, demands)
    return Results(
        model=model,
        verdict=lone_verdict(variant, len(split.score), budget),
        reference=variant.name,
        chosen=variant.name,
        recommended=variant.name,
        budget=budget,
        variants=[variant],
        conditions=comparison.conditions,
        timed_runs=defaults.TIMED_RUNS,
        data=DataUsed(
            description=split.description,
            scoring_images=len(split.score),
            fitting_images=len(split.fit),
            digest=scoring_digest(split.score),
        ),
        warnings=warnings + comparison.warnings,
    )
