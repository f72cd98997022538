"""What `compress` and `search` share: the checks, the models to compare with, and the verdict."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

from vitedge.analysis.run import RunAnalyser
from vitedge.api.shared.arguments import (
    Inputs,
    as_path,
    constraints_of,
    give_new_head,
    take_output_of,
)
from vitedge.api.shared.options import DataLike, JobOptions, ModelLike, PathLike
from vitedge.data.classes import class_names, class_warnings
from vitedge.data.folders import ImageFile, check_readable
from vitedge.data.labels import knows_most
from vitedge.data.roles import Split, draw, overlap_warning, split_images
from vitedge.data.variety import calibration_warnings, scoring_warnings
from vitedge.measure.accuracy import metric_for
from vitedge.measure.budget import check_budget
from vitedge.measure.recommendation import choose, recommend
from vitedge.measure.results import Results
from vitedge.measure.variants import Entry, data_used, measure_variants
from vitedge.measure.verdict import verdict
from vitedge.models.card import Card
from vitedge.models.model import Model
from vitedge.models.spec import ModelSpec
from vitedge.pipeline.baselines import (
    Baseline,
    BaselineTraining,
    ForeignBaseline,
    build_baseline,
    load_baselines,
)
from vitedge.pipeline.build import Pipeline, check_model_and_recipe
from vitedge.pipeline.recipe import Recipe
from vitedge.pipeline.run_folder import RunFolder, check_run_can_start
from vitedge.pipeline.unknown_images import FamiliarImages
from vitedge.recipe_search.accuracy.criterion import criterion_for
from vitedge.recipe_search.strategies.shrink import shrink
from vitedge.recipe_search.strategies.sweep import sweep_sizes
from vitedge.runtime.hashing import content_key
from vitedge.runtime.output_kinds import EMBEDDING
from vitedge.support import defaults
from vitedge.support.allocator import keep_freed_memory
from vitedge.support.constraints import Constraints
from vitedge.support.errors import InputError
from vitedge.support.progress import log, recorded_warnings
from vitedge.targets import Target, find_target
from vitedge.targets.harness import Harness
from vitedge.training.settings import Finetuning
from vitedge.training.supervised import probe
from vitedge.training.task import Task

REFERENCE = "original"


@dataclass(frozen=True)
class Request:
    """The arguments, once all has been checked that needs no model and no image."""

    inputs: Inputs
    out: Path
    target: Target
    constraints: Constraints
    options: JobOptions

    @classmethod
    def checked(
        cls, model: ModelLike, data: DataLike, out: PathLike, options: JobOptions, command: str
    ) -> Self:
        constraints = constraints_of(options, model)
        target = find_target(options["target"], options["precision"])
        inputs = Inputs.of(model, data, options)
        check_run_can_start(as_path(out), inputs.spec.name, command, *inputs.folders)
        return cls(inputs, as_path(out), target, constraints, options)

    @property
    def spec(self) -> ModelSpec:
        return self.inputs.spec

    def split(self, needs_labels: bool, card: Card, output: str | None) -> Split:
        data, calibration, options = self.inputs.data(card), self.inputs.calibration, self.options
        columns = options["label_column"], output
        return split_images(data, calibration, options["group_by"], needs_labels, *columns)


@dataclass
class Job:
    request: Request
    source: Model
    split: Split
    score: list[ImageFile]
    pipeline: Pipeline
    harness: Harness
    warnings: list[str]
    lacked_classes: bool = False
    baselines: list[Baseline | ForeignBaseline] = field(default_factory=list)
    baseline_training: BaselineTraining | None = None
    familiar: FamiliarImages | None = None

    @classmethod
    def load(
        cls, request: Request, harness: Harness, needs_labels: bool, may_teach: bool = False
    ) -> Self:
        """If it `may_teach`, a model that lacks most of the classes gets a head for them."""
        keep_freed_memory()
        constraints, options, spec = request.constraints, request.options, request.spec
        source = _load_source(spec, may_teach)
        card = source.card
        output = spec.output or card.stated_output
        # A bare backbone may be taught, but not one that is meant as an embedding model.
        may_teach = may_teach and (card.output_is_assumed or not card.is_embedding)
        output = None if may_teach and not spec.output and card.synsets else output
        split = request.split(needs_labels or bool(constraints.ok_class), card, output)
        names = {name for image in split.score for name in image.label_names} - {""}
        if lacks := may_teach and bool(names) and not _knows_most(card, split, names):
            split = split if split.labelled else request.split(True, card, output)
            _give_classes(source, split, request.inputs)
        elif request.inputs.calibration and not (split.labelled or card.synsets):
            # Baselines have yet to learn these classes. Without usable labels they are only timed.
            with suppress(InputError):
                split = request.split(True, card, output)
        if spec.output and spec.output != card.output_kind:
            source.read_output_as(spec.output)
        card.require_supported()
        take_output_of(split.score, card)
        if constraints.ok_class is not None:
            card.require_one_class("--ok-class")
        if (gate := card.gate) and constraints.ok_class is None and split.labelled:
            constraints = replace(constraints, ok_class=gate.ok_class, max_escape=gate.max_escape)
        score = draw(split.score, options["limit"])
        metric = metric_for(card, score, options["metric"])
        task, warnings = Task(split.labelled, constraints, metric=metric), [*harness.warnings]
        pipeline = Pipeline(split.fit, harness.target, task, partial(shrink, harness))
        return cls(request, source, split, score, pipeline, harness, warnings, lacks)

    @property
    def constraints(self) -> Constraints:
        return self.pipeline.task.constraints

    def check(
        self, names: Sequence[str], reads_labels: bool, recipes: Sequence[Recipe] = ()
    ) -> None:
        """Refuse what cannot work, load the baselines under other `names`, and log warnings."""
        source, split, target = self.source, self.split, self.harness.target
        for recipe in recipes:
            check_model_and_recipe(source, recipe, target)
        source.card.truth(split.score)  # refuses unknown classes
        specs = self.request.options["baselines"]
        taken, metric = [REFERENCE, *names], self.pipeline.task.metric
        with recorded_warnings() as of_baselines:
            self.baselines = load_baselines(specs, source, split, taken, target, metric)
        images = dict.fromkeys([*self.score, *split.fit])
        reads_labels = reads_labels or self.lacked_classes or self.constraints.ok_class is not None
        if split.labelled and reads_labels and not source.card.is_embedding:
            class_names(split)
            self.warnings += class_warnings(split)
            images |= dict.fromkeys(split.labelled)
        if rate := self.constraints.reject_unknown:
            # Images with no labels may hold classes that the model lacks.
            self.familiar = FamiliarImages(split.labelled or split.fit, rate, target)
            images |= dict.fromkeys(self.familiar.drawn(source.card.trained_on))
        check_readable(list(images), source.card.preprocessing)
        self.warnings += self.familiar.check(source.card.trained_on) if self.familiar else []
        self.warnings += calibration_warnings(split.fit) + scoring_warnings(self.score)
        size_is_known = source.network.has_tokens
        of_framing = self.request.inputs.check_framing(source.card, self.score, size_is_known)
        for recipe in recipes:
            self.pipeline.check_task(source, recipe)
        log.info(split.description)
        overlap = overlap_warning(self.score, source.card.fitted_on)
        for warning in filter(None, [*self.warnings, overlap]):
            log.warning(warning)
        self.warnings += of_framing + of_baselines

    def key(self, build_key: str) -> str:
        """What decides the whole run, given what decides its bundle."""
        scored = [(image.digest, image.class_name) for image in self.score]
        baselines = [(baseline.name, baseline.identity()) for baseline in self.baselines]
        where, options = self.harness.conditions.key(), self.request.options
        shown = options["analysis"], options["images"]
        limits, metric = self.constraints.key(), self.pipeline.task.metric.key()
        return content_key(build_key, scored, baselines, where, limits, shown, *metric)

    def begin(self, run: RunFolder, judging_images: int) -> Entry:
        """Export the original, and note how baselines learn. Both need the model as it was given.

        If a search has `judging_images`, they also choose the sizes that each baseline is tried at.
        """
        self.pipeline, task = self.pipeline.with_workspace(run.workspace), self.pipeline.task
        if self.lacked_classes:
            probe(self.source, task, Finetuning())
        if any(baseline.learns for baseline in self.baselines):
            sweep = None
            if judging_images:
                criterion = criterion_for(self.source, task, judging_images, self.harness)
                sweep = partial(sweep_sizes, estimator=criterion, allowed=criterion.allowed)
            self.baseline_training = BaselineTraining.like(self.source, sweep)
        original = self.pipeline.build(self.source, Recipe(REFERENCE), run.variant(REFERENCE))
        return self._with_test(
            Entry(REFERENCE, "reference", original, run.relative(original.folder))
        )

    def build_baselines(self, run: RunFolder) -> list[Entry]:
        entries: list[Entry] = []
        while self.baselines:
            baseline = self.baselines.pop(0)  # so that its weights are freed
            built, trouble = build_baseline(baseline, self.pipeline, run, self.baseline_training)
            entries += map(self._with_test, built)
            self.warnings += trouble
        return entries

    def measure(self, entries: Sequence[Entry], run: RunFolder, is_chosen: bool = False) -> Results:
        """The original comes first, and then the compressed. One of those ends in `bundle/`.

        That is the first if it `is_chosen` already, by images that do not score.
        """
        entries = [self._with_test(entry) for entry in entries]
        measured = measure_variants(entries, self.score, self.harness, self.pipeline.task.metric)
        variants, constraints = measured.variants, self.constraints
        own = [entry for entry in entries if entry.role != "baseline"]
        reference, *compressed = variants[: len(own)]
        chosen = compressed[0] if is_chosen else choose(compressed, constraints)
        best = recommend(variants, chosen, constraints)
        if self.request.options["analysis"]:
            analyser = RunAnalyser(entries, measured, self.score, self.pipeline, self.harness, run)
            analyser.analyse([chosen, best], self.request.options["images"])
        [artifact] = (entry.artifact for entry in own if entry.name == chosen.name)
        run.promote(artifact.folder)
        chosen.bundle = run.relative(run.bundle)
        budget = check_budget(chosen, constraints)
        fitted = set(artifact.manifest.fitted_on) - {image.clip for image in self.split.fit}
        return Results(
            model=self.request.spec.name,
            target=self.harness.target.name,
            verdict=verdict(variants, chosen, budget, best),
            reference=reference.name,
            chosen=chosen.name,
            recommended=best.name,
            budget=budget,
            variants=variants,
            conditions=measured.conditions,
            timed_runs=None if self.harness.accuracy_only else defaults.TIMED_RUNS,
            data=data_used(self.split, self.score, len(fitted)),
            warnings=self.split.warnings + self.warnings + measured.warnings,
        )

    def _with_test(self, entry: Entry) -> Entry:
        """Any model that is scored may be the one to ship, so each rejects unknown images."""
        if not (self.familiar and entry.scored):
            return entry
        artifact, warnings = self.familiar.add_test(entry.name, entry.artifact)
        self.warnings += [each for each in warnings if each not in self.warnings]
        return replace(entry, artifact=artifact)


def _load_source(spec: ModelSpec, may_teach: bool) -> Model:
    """One that is yet to be taught is no model of the --output that it will have."""
    waits = may_teach and spec.output != EMBEDDING and spec.labels is None
    return (replace(spec, output=None) if waits else spec).load()


def _knows_most(card: Card, split: Split, names: set[str]) -> bool:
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
    was_backbone = model.card.is_embedding
    names, targets = class_names(split), inputs.target_names()
    give_new_head(model, targets if set(targets) == set(names) else names, split, inputs.spec)
    log.info("%s does not know these classes, so it first gets a head for them.", name)
    if was_backbone:
        log.info("To keep it as an embedding model instead, give --output embedding.")
