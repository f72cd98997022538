"""The one flow of `finetune`, `compress`, `search` and `export`, which differ only in their `Plan`.

A request is checked, and each image is given its role. The models are made, get their last step,
and are chosen among. Only then do the test images speak, and they only confirm.
"""

import ctypes
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from vitedge.commands.arguments import Inputs, as_path, give_new_head, take_output_of
from vitedge.commands.good_parts import make_detector, with_inferred_output
from vitedge.commands.options import DataLike, ModelLike, PathLike
from vitedge.data.checks import check_calibration, class_names
from vitedge.data.copies import Grouping
from vitedge.data.folders import ImageFile, check_readable, with_bit_depth
from vitedge.data.labels import knows_most
from vitedge.data.roles import Need, Split, draw, never_seen, split_images
from vitedge.deploy.bundle import check_bank, renaming_students
from vitedge.deploy.harness import Harness
from vitedge.measure import recommendation
from vitedge.measure.recommendation import check_budget
from vitedge.measure.results import Choice, Results, Variant
from vitedge.measure.scoring import metric_for
from vitedge.measure.variants import (
    Entry,
    Measured,
    data_used,
    estimated_rows,
    measure_variants,
    timed_rows,
    timed_runs,
    validation_rows,
)
from vitedge.measure.verdict import verdict
from vitedge.models.card import Card, public_name
from vitedge.models.importers.class_names import has_named_classes, name_classes
from vitedge.models.loading import check_model_name
from vitedge.models.model import Model
from vitedge.models.spec import is_onnx_file
from vitedge.pipeline.analysis import RunAnalyser, ScoredModel
from vitedge.pipeline.anomaly_step import AnomalyStep
from vitedge.pipeline.baselines import Baseline, build_baseline, effort_like, load_baselines
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.gallery import add_gallery
from vitedge.pipeline.last_step import USUAL_IMAGES, Finished, LastStep
from vitedge.pipeline.recipe import Recipe
from vitedge.pipeline.run_folder import RunFolder, check_run_can_start, open_run
from vitedge.report import shown
from vitedge.report.run_files import finish_run
from vitedge.runtime.manifest import BUNDLE_FOLDER, content_key, find_bundle
from vitedge.support.constraints import Constraints
from vitedge.support.messages import InputError, encodable, log, recorded_warnings
from vitedge.tasks import labelling_of
from vitedge.tasks.metrics import AGREEMENT, TOP_1, Metric
from vitedge.tasks.task import ANOMALY, EMBEDDING
from vitedge.training.features import is_open, logits_of, settle_framing
from vitedge.training.problem import Problem

FOR_FRAMING = Need(
    "Finding the --mean and --std of these weights, which were not given,", must_be_unseen=False
)
REFERENCE = "original"
LAST_STEPS: dict[str, type[LastStep]] = {ANOMALY: AnomalyStep}
# glibc's numbers for the two options.
TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
LARGEST_REUSED_BYTES = 2**25
MAX_IDLE_BYTES = 2**29


def step_for(card: Card) -> type[LastStep]:
    return LAST_STEPS.get(card.output_kind, LastStep)


@dataclass(frozen=True)
class Request:
    """The arguments, once all has been checked that needs no model and no image."""

    command: str
    inputs: Inputs
    out: Path
    limits: Constraints
    options: Mapping[str, Any]

    @classmethod
    def checked(
        cls,
        command: str,
        model: ModelLike,
        data: DataLike | None,
        out: PathLike,
        options: Mapping[str, Any],
        learns: bool = False,
    ) -> Self:
        limits = Constraints.among(options)
        inputs = Inputs.of(model, data, options, learns)
        inputs = with_inferred_output(inputs) if learns else inputs
        if not (inputs.spec.is_bundle or inputs.spec.output == ANOMALY):
            limits.inheriting(None, None)  # refuses those that are incomplete
        check_run_can_start(as_path(out), inputs.spec.name, command, *inputs.folders)
        _check_rivals(options)
        return cls(command, inputs, as_path(out), limits, options)

    def constraints(self, card: Card) -> Constraints:
        return step_for(card).constraints_of(card, self.limits)

    def split(self, needs_labels: bool, card: Card | None, output: str | None) -> Split:
        """With no `card`, the targets of a data set are not taken for its classes."""
        inputs, options = self.inputs, self.options
        grouping = Grouping.of(options["group_by"], inputs.spec.remembered_grouping)
        columns = options["label_column"], labelling_of(output)
        return split_images(inputs.data(card), inputs.calibration, grouping, needs_labels, *columns)


def _check_rivals(options: Mapping[str, Any]) -> None:
    for kind in ("baseline", "student"):
        for name in map(str, options.get(f"{kind}s", ())):
            if not (name in ("", "auto", "none") or is_onnx_file(name) or find_bundle(name)):
                check_model_name(name.partition("=")[0], f"--{kind} {name} cannot be used. ")


@dataclass(frozen=True)
class Assignment:
    """`card` is that of the model which the run starts from. `limit` images score, or else all."""

    card: Card
    split: Split
    constraints: Constraints
    metric: Metric = TOP_1
    limit: int | None = None

    @cached_property
    def score(self) -> list[ImageFile]:
        return self.card.to_score(draw(self.split.score, self.limit))

    def key(self) -> object:
        scored = [image.key() for image in self.score]
        return self.split.key(), self.split.group_by, scored, self.constraints, self.metric.key()

    def apart_from(self, cards: Sequence[Card]) -> Self:
        """For other models that are to be scored too."""
        score = never_seen(self.split.score, [card.history for card in cards])
        return replace(self, split=replace(self.split, score=score))

    def problem(self, harness: Harness, run: RunFolder | None = None) -> Problem:
        """All of it that a model may be made with, which is no image that scores."""
        split, limits = self.split, (self.constraints, self.metric)
        workspace = run.workspace if run else None
        return Problem(
            split.fit, harness.target, split.labelled, *limits, split.validation, workspace
        )

    def last_step(self, harness: Harness) -> LastStep:
        split = replace(self.split, score=[])
        return step_for(self.card)(self.card, split, self.constraints, harness)


def pose(
    request: Request,
    card: Card,
    split: Split,
    reads_labels: bool,
    model: Model | None = None,
) -> Assignment:
    """Give each image its role, and refuse what cannot work. It completes the `card`'s framing.

    That of a `model` which came with none is found on the images.
    """
    constraints, options = request.constraints(card), request.options
    card.truth(split.score)  # refuses unknown classes
    is_guessed = model is not None and is_open(model, request.inputs.spec.framing)
    step, need = step_for(card), FOR_FRAMING if is_guessed and not split.labelled else None
    reads_labels = reads_labels or constraints.ok_class is not None
    split = step.with_roles(split, card, constraints, reads_labels, need)
    score = draw(split.score, options.get("limit"))
    needs_all = reads_labels or is_guessed or constraints.reject_unknown
    images = [*score, *split.fit, *split.validation, *(split.labelled if needs_all else ())]
    images = sorted(set(images), key=lambda image: image.path)
    card.preprocessing = with_bit_depth(card.preprocessing, images)
    check_readable(images, card.preprocessing)
    check_calibration(split.fit, score)
    if model and is_guessed:
        settle_framing(model, request.inputs.spec.framing, [*split.labelled, *split.validation])
    request.inputs.check_against_own_code(card, score, model)
    metric = metric_for(card, card.to_score(score), options.get("metric"))
    split = step.screened(split, model, constraints) if model else split
    return Assignment(card, split, constraints, metric, options.get("limit"))


def _as_detector(request: Request, source: Model) -> tuple[Model, Assignment]:
    """For finding defects, whatever the `source` was for."""
    split = request.split(True, None, ANOMALY)
    make_detector(source, split, request.limits.ok_class, request.inputs.spec.framing)
    return source, pose(request, source.card, split, True, source)


def load_assignment(
    request: Request, reads_labels: bool, may_teach: bool = False
) -> tuple[Model, Assignment, bool]:
    """With whether the model lacked most of the classes, and has a head for them to be fitted.

    That is so only if it `may_teach`.
    """
    spec = request.inputs.spec
    if spec.output == ANOMALY:
        return *_as_detector(request, spec.load_as_given()), False
    # One that is yet to be taught is no model of the --output that it will have.
    waits = may_teach and not labelling_of(spec.output).is_optional and spec.labels is None
    source = (replace(spec, output=None) if waits else spec).load()
    card = source.card
    is_public = card.synsets or (card.output_is_assumed and not card.labels)
    inputs = with_inferred_output(request.inputs) if may_teach and is_public else request.inputs
    if (inputs.spec.output or card.output_kind) == ANOMALY:
        return *_as_detector(replace(request, inputs=inputs), source), False
    output = spec.output or card.stated_output
    # A bare backbone may be taught, but not one that is meant as an embedding model.
    may_teach = may_teach and (card.output_is_assumed or bool(card.labels))
    output = None if may_teach and not spec.output and card.synsets else output
    has_gate = request.constraints(card).ok_class is not None
    is_named = may_teach and has_named_classes(source) and not has_gate
    # Such a model needs no labels at all, and neither does an embedding.
    split = request.split(reads_labels or has_gate, card, EMBEDDING if is_named else output)
    if is_named and not any(image.class_name for image in split.score):
        return source, _by_agreement(request, source, split), False
    names = {name for image in split.score for name in image.label_names} - {""}
    if lacks := may_teach and bool(names) and not _knows_most(card, split, names):
        split = split if split.labelled else request.split(True, card, output)
        if lacks := bool(split.labelled) or not spec.takes_class_names(source):
            _give_classes(source, split, request.inputs)
        else:
            name_classes(source, sorted(names))
    elif (
        request.inputs.calibration
        and not split.labelled
        and (card.framing_is_assumed or not card.synsets)
    ):
        # Baselines have yet to learn these classes. Without usable labels they are only timed.
        with suppress(InputError):
            split = request.split(True, card, output)
    if spec.output and spec.output != card.output_kind:
        source.read_output_as(spec.output)
    card.require_supported()
    take_output_of(split.score, card)
    return source, pose(request, card, split, reads_labels or lacks, source), lacks


def _by_agreement(request: Request, source: Model, split: Split) -> Assignment:
    """The test images are model-labelled, by the original."""
    card, images = source.card, draw(split.score, request.options.get("limit"))
    if request.options.get("metric"):
        raise InputError("That --metric needs labels, and the images have none. Leave it out.")
    check_readable(images, card.preprocessing)
    answers = card.task.decode(logits_of(source, images)).tolist()
    score = [x.labelled(card.labels[answer]) for x, answer in zip(images, answers, strict=True)]
    said = " They have no labels, so each model is scored by its agreement with the original."
    split = replace(split, score=score, description=split.description + said)
    return replace(pose(request, card, split, False, source), metric=AGREEMENT)


def _knows_most(card: Card, split: Split, names: set[str]) -> bool:
    if split.score[0].legend and not card.task.labelling.is_masks:
        return False
    with suppress(InputError):
        return bool(card.labels and card.truth(split.score))
    return knows_most(names, card.labels, card.synsets)


def _give_classes(model: Model, split: Split, inputs: Inputs) -> None:
    """As `finetune` would. The head is fitted once all has been checked."""
    name = model.card.source.name
    if not split.labelled:
        raise InputError(
            f"{name} does not know the classes in --data, such as '{split.score[0].class_name}', "
            "and there are no labelled images to teach it with. Give --data a train/ folder, or "
            "drop --calibration, so that --data is split."
        )
    was_backbone = not model.card.labels
    names, targets = class_names(split), inputs.target_names()
    give_new_head(model, targets if set(targets) == set(names) else names, split, inputs.spec)
    log.info("%s does not know these classes, so it first gets a head for them.", name)
    if was_backbone:
        log.info("To keep it as an embedding model instead, give --output embedding.")


@dataclass(frozen=True)
class Rivals:
    """None of the models has seen an image that scores in `assignment`."""

    source: Model
    baselines: list[Baseline]
    assignment: Assignment
    harness: Harness

    @classmethod
    def load(
        cls,
        specs: Sequence[str],
        source: Model,
        assignment: Assignment,
        harness: Harness,
        taken: Sequence[str],
    ) -> Self:
        """No baseline gets one of the names that are `taken`."""
        names, metric = [REFERENCE, *taken], assignment.metric
        baselines = load_baselines(specs, source, assignment.split, names, harness.target, metric)
        cards = [each.model.card for each in baselines if not each.why_unscored]
        return cls(source, baselines, assignment.apart_from(cards), harness)

    def key(self) -> object:
        return self.source.identity(), [(each.name, each.identity()) for each in self.baselines]

    def original(self, problem: Problem, run: RunFolder) -> Entry:
        """It must still be as it was given."""
        bundle = build_bundle(problem, self.source, Recipe(REFERENCE), run.variant(REFERENCE))
        return Entry(REFERENCE, "reference", bundle, run.relative(bundle.folder))

    def build(self, problem: Problem, run: RunFolder) -> list[Entry]:
        entries, effort = list[Entry](), effort_like(self.source)
        while self.baselines:  # each is dropped, so that its weights are freed
            entries += build_baseline(self.baselines.pop(0), problem, run, effort)
        return entries


@dataclass(frozen=True)
class Plan:
    """`make` builds the models under `variants/`, the original first and then the run's own.

    `key` is whatever decides them, beside the assignment. `students` are named as the user gave
    them. If the first own model `is_chosen` already, no other may take `bundle/`. `annotate` may
    add to the results. `check_time` ends the analysis with an error, once the time is up.
    """

    assignment: Assignment
    key: object
    make: Callable[[RunFolder], list[Entry]]
    students: Sequence[str] = ()
    is_chosen: bool = False
    annotate: Callable[[Results], None] | None = None
    check_time: Callable[[], None] = lambda: None


def execute(
    request: Request,
    opening: AbstractContextManager[Harness],
    plan_for: Callable[[Harness], Plan],
) -> shown.Results:
    """`plan_for` loads and checks all that it can, before any long work."""
    keep_freed_memory()
    with recorded_warnings() as warnings, opening as harness:
        plan = plan_for(harness)
        assignment, options = plan.assignment, request.options
        last_step = assignment.last_step(harness)
        if assignment.score:
            check_bank(assignment.card, harness.target, assignment.split.labelled)
        last_step.check()
        if assignment.score:
            for line in (*assignment.split.understood, assignment.split.description):
                log.info(line)
            for warning in harness.warnings:
                log.warning(warning)
        wanted = options.get("analysis"), options["images"]
        key = content_key(plan.key, assignment.key(), harness.conditions.key(), wanted)
        with open_run(request.out, key, request.command) as run:
            if earlier := run.finished():
                return shown.shown(earlier)
            run.demote()
            finished = [_with_students(last_step.finish(each), plan) for each in plan.make(run)]
            entries = {each.entry.name: each.entry for each in finished}
            if assignment.score:
                results = _judged(request, plan, finished, last_step, run)
            else:
                results = _unmeasured(request, finished[0].entry, harness)
            chosen = entries[results.chosen].artifact
            run.promote(chosen.folder)
            results.variant(results.chosen).bundle = BUNDLE_FOLDER
            if plan.annotate:
                plan.annotate(results)
            results.verdict = verdict(results)
            results.warnings = [*map(encodable, request.inputs.warnings + warnings)]
            return finish_run(
                run, results, chosen.manifest.recipe, request.command, options["images"]
            )


def _with_students(finished: Finished, plan: Plan) -> Finished:
    """A bundle holds no path, and the run's recipe needs that of a student to be replayed."""
    paths, artifact = {public_name(name): name for name in plan.students}, finished.entry.artifact
    recipe = renaming_students(artifact.manifest.recipe, lambda name: paths.get(name, name))
    return replace(
        finished, entry=replace(finished.entry, artifact=artifact.altered(recipe=recipe))
    )


def _unmeasured(request: Request, entry: Entry, harness: Harness) -> Results:
    names = dict.fromkeys(("reference", "chosen", "recommended"), entry.name)
    return _results(request, harness, Measured(harness.conditions, [entry.unmeasured()]), **names)


def _results(request: Request, harness: Harness, measured: Measured, **fields: Any) -> Results:
    return Results(
        model=request.inputs.spec.name,
        target=harness.target.name,
        verdict="",
        variants=measured.variants,
        conditions=measured.conditions,
        **fields,
    )


def _judged(
    request: Request, plan: Plan, finished: list[Finished], last_step: LastStep, run: RunFolder
) -> Results:
    assignment, harness, options = plan.assignment, last_step.harness, request.options
    measured = measure_variants(
        [x.entry for x in finished], assignment.score, harness, assignment.metric
    )
    variants = {variant.name: variant for variant in measured.variants}
    built = {each.entry.name: each for each in finished if each.entry.name in variants}
    entries = [each.entry for each in built.values()]
    own, choice = _choose(
        plan, [*built.values()], timed_rows(entries, measured.variants), last_step
    )
    original, chosen, picked = measured.variants[0], variants[own], variants[choice.picked]
    decision, recommended = recommendation.confirm(picked, original, choice, assignment.constraints)
    budget = check_budget(chosen, assignment.constraints)
    why = recommendation.obstacle(picked, assignment.constraints)
    if budget.met and decision == "ship-nothing" and why and why.spoils_budget:
        budget.met, budget.proved, budget.images_to_prove = False, False, None
    described = [chosen] if picked is chosen else [chosen, picked]
    for number, variant in enumerate(described, start=1):
        if not check_budget(variant, assignment.constraints).met:
            built[variant.name].name_forcing_defects()
        if options["images"]:
            before, after = (
                ScoredModel(built[x.name].entry.artifact, measured.scored[x.name], x)
                for x in (original, variant)
            )
            add_gallery(after, before, harness, run.path, number)
    if options.get("analysis"):
        problem = assignment.problem(harness, run)
        analyser = RunAnalyser(
            entries, measured, assignment.score, problem, harness, run, plan.check_time
        )
        analyser.analyse(described, options["images"])
    clips = {image.clip for image in (*assignment.split.fit, *assignment.split.validation)}
    fitted = set(built[own].entry.artifact.manifest.fitted_on) - clips
    return _results(
        request,
        harness,
        measured,
        reference=original.name,
        chosen=own,
        recommended=recommended.name,
        decision=decision,
        choice=choice,
        budget=budget,
        timed_runs=None if harness.accuracy_only else timed_runs(entries),
        data=data_used(assignment.split, assignment.score, len(fitted)),
    )


def _choose(
    plan: Plan, finished: list[Finished], timed: list[Variant], last_step: LastStep
) -> tuple[str, Choice]:
    """The name of the model for `bundle/`, and the pick. It is given no figure from scoring."""
    assignment, limits = plan.assignment, plan.assignment.constraints
    if len(finished) == 1:
        return timed[0].name, Choice(picked=timed[0].name, rows=0)
    has_budget = replace(limits, reject_unknown=None) != Constraints()
    own = [each.entry for each in finished if each.entry.role == "compressed"]
    own = own if has_budget and not plan.is_chosen else own[:1]
    rows = _rows_to_choose_by(assignment, finished, own, timed, last_step)
    recipes = [row for row in rows if row.name in {entry.name for entry in own}]
    chosen = recommendation.pick_recipe(recipes, limits) if recipes[1:] else recipes[0]
    if chosen.accuracy is None:
        picked = recommendation.against_original(chosen, rows[0], limits)
        return chosen.name, Choice(picked=picked.name)
    choice = recommendation.pick(rows, chosen, limits)
    baseline = recommendation.best_baseline(rows, limits)
    choice.baseline = baseline.name if baseline else None
    choice.is_sure &= all(
        last_step.is_new_to(each.entry.artifact.manifest) for each in finished[:2]
    )
    return chosen.name, choice


def _rows_to_choose_by(
    assignment: Assignment,
    finished: list[Finished],
    own: list[Entry],
    timed: list[Variant],
    last_step: LastStep,
) -> list[Variant]:
    """The original's comes first. With nothing to choose, or to choose on, they have only times."""
    original, *others = (each.entry for each in finished)
    images, harness, rows = last_step.images, last_step.harness, {x.name: x for x in timed}
    tallies = {each.entry.name: each.tallies for each in finished if each.tallies}
    rivals = [
        entry
        for entry in others
        if entry.scored and not entry.artifact.manifest.history.learned_among(images)
    ]
    if images and (rivals[1:] or tallies):
        entries = [original, *(each for each in others if each in own or each in rivals)]
        return validation_rows(entries, rows, tallies, images, harness, assignment.metric)
    if own[1:]:
        fitted = {digest for entry in own for digest in entry.artifact.manifest.fitted_on}
        pool = sorted(draw(assignment.split.fit, None), key=lambda image: image.digest in fitted)
        return estimated_rows([original, *own], rows, pool[:USUAL_IMAGES], harness)
    return [rows[original.name], rows[own[0].name]]


def keep_freed_memory() -> None:
    """glibc hands each one back to the system, and then has to fault every page in again.

    On a CPU that is a quarter of a ViT's time, and half of a CNN's.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, LARGEST_REUSED_BYTES)
        ctypes.CDLL(None).mallopt(TRIM_THRESHOLD, MAX_IDLE_BYTES)
