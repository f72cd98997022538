"""`finetune`: a model for the user's own classes."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from vitedge.commands.arguments import as_path, give_new_head
from vitedge.commands.flow import Assignment, Plan, Request, execute, load_assignment, pose
from vitedge.commands.options import (
    DataLike,
    FinetuneOptions,
    ModelLike,
    PathLike,
    command_line,
    takes_options,
)
from vitedge.data.checks import class_names
from vitedge.data.labels import ok_index
from vitedge.deploy.harness import Harness, cpu_harness
from vitedge.measure.variants import Entry
from vitedge.models.model import Model
from vitedge.models.spec import ModelSpec
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import Recipe
from vitedge.pipeline.run_folder import RunFolder
from vitedge.report.shown import Results
from vitedge.report.terminal import show_results
from vitedge.support.messages import InputError
from vitedge.support.settings import parse, read_yaml
from vitedge.tasks import task_named
from vitedge.tasks.classes import check_class_weights
from vitedge.tasks.metrics import Metric
from vitedge.tasks.task import ANOMALY
from vitedge.training import teach
from vitedge.training.distributed import on_rank_zero
from vitedge.training.settings import Effort

MODES = ("auto", "probe", "full")
# The names of the one model of a run.
FINE_TUNED, DETECTOR = "fine-tuned", "detector"


@on_rank_zero
@takes_options
def finetune(
    model: ModelLike, data: DataLike, out: PathLike, **options: Unpack[FinetuneOptions]
) -> Results:
    """Teach `model` the classes in `data`, score it, and write `out`.

    From good parts alone it learns to find defects, and from masks to segment. `training` holds
    further settings, or names a YAML file of them.
    A missed `max_escape` is no error: see `budget.met` in the results.
    """
    command = command_line("finetune", finetune, model, {"data": data, "out": out, **options})
    settings = _settings(options)
    mode = _mode(options["mode"], settings)
    request = Request.checked(command, model, data, out, options, learns=True)
    opening = nullcontext(cpu_harness(options["threads"]))
    if request.inputs.spec.output != ANOMALY:
        return execute(request, opening, partial(_plan, request, mode, settings))
    if options["mode"] == "full" or settings.model_fields_set:
        raise task_named(ANOMALY).no_head("A setting for training")
    return execute(request, opening, partial(_plan_detector, request))


def _plan_detector(request: Request, harness: Harness) -> Plan:
    source, assignment, _ = load_assignment(request, reads_labels=True)
    source.check_exportable()
    make = partial(_made, source, assignment, DETECTOR, None, harness)
    return Plan(assignment, (DETECTOR, source.identity()), make)


def _plan(request: Request, mode: str, settings: Effort, harness: Harness) -> Plan:
    spec, split = request.inputs.spec, request.split(False, None, request.inputs.spec.output)
    if not (split.labelled and all(image.class_name for image in split.score)):
        raise InputError(
            "Fine-tuning needs a label for each image. Give class folders, or a table."
        )
    names, legend = class_names(split), split.labelled[0].legend
    if legend and not legend.is_named and len(spec.label_names() or ()) >= len(names):
        names = spec.label_names() or names
    names = _in_order(names, spec, request.inputs.target_names())
    check_class_weights(settings.class_weights, names)
    if request.limits.max_escape and request.limits.ok_class:
        ok_index(request.limits.ok_class, names, None)  # refuses an unknown one
    source = spec.load_as_given()
    source.check_exportable()
    give_new_head(source, names, split, spec)
    assignment = pose(request, source.card, split, reads_labels=True)
    _check_output(source, settings, assignment.metric)
    usual = teach.lesson_for(source).usual_effort(len(assignment.split.labelled), settings)
    if usual and request.options["mode"] != "probe":
        mode, settings = "full", usual
    teach.warn_of_small_classes(assignment.split.labelled, source)
    if mode == "full":
        assignment.problem(harness).to_stop_early()  # refuses too few
    effort = settings.model_copy(update={"blocks": 0}) if mode == "probe" else settings
    make = partial(_made, source, assignment, FINE_TUNED, effort, harness)
    return Plan(assignment, (mode, source.identity(), settings), make)


def _made(
    source: Model,
    assignment: Assignment,
    name: str,
    effort: Effort | None,
    harness: Harness,
    run: RunFolder,
) -> list[Entry]:
    problem, folder = assignment.problem(harness, run), run.variant(name)
    if effort and not folder.exists():
        teach.finetune(source, problem, effort)
    artifact = build_bundle(problem, source, Recipe(name), folder)
    source.network.to("meta")  # frees the weights before measuring
    return [Entry(name, "reference", artifact, run.relative(folder))]


def _settings(options: Mapping[str, Any]) -> Effort:
    training, keys = options["training"], ("epochs", "batch_size", "learning_rate", "seed")
    written: Any = dict(training) if isinstance(training, Mapping) else {}
    if isinstance(training, PathLike):
        if not (path := as_path(training)).is_file():
            raise InputError(f"--training {path} is not a file. Give a YAML file of settings.")
        written = read_yaml(path) or {}
        parse(Effort, written, str(path))
    given = {key: options[key] for key in keys if options[key] is not None}
    return parse(Effort, written | given, "The training settings")


def _mode(mode: str, settings: Effort) -> str:
    if mode not in MODES:
        raise InputError(f"--mode {mode} is not available. Use {', '.join(MODES)}.")
    for_full = sorted(settings.model_fields_set - {"class_weights", "seed"})
    if mode == "probe" and for_full:
        raise InputError(
            f"--mode probe is solved at once, with no `{for_full[0]}`. Use --mode full."
        )
    return mode if mode != "auto" else "full" if for_full else teach.default_mode()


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


def _check_output(model: Model, settings: Effort, metric: Metric) -> None:
    if isinstance(settings.class_weights, dict):
        model.card.require("class weights", "A weight for each class")
    if not metric.needs_labels:
        raise InputError("Fine-tuning is meant to change the embeddings. Give --metric recall@1.")


def finetune_command(**given: Any) -> bool:
    return show_results(finetune(**given), given["out"])
