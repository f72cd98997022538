"""What `compress` and `search` share: the checks, the models to compare with, and the verdict."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

from vitedge.analysis.run import RunAnalyser
from vitedge.api.arguments import as_path, constraints_of, model_spec
from vitedge.api.options import JobOptions, PathLike
from vitedge.data.classes import class_names, class_warnings
from vitedge.data.folders import ImageFile, check_readable
from vitedge.data.labels import knows_most
from vitedge.data.roles import Split, draw, overlap_warning, split_images
from vitedge.data.variety import calibration_warnings, scoring_warnings
from vitedge.measure.budget import check_budget
from vitedge.measure.recommendation import choose, recommend
from vitedge.measure.results import Results
from vitedge.measure.variants import Entry, data_used, measure_variants
from vitedge.measure.verdict import verdict
from vitedge.models.framing import Framing
from vitedge.models.model import Model
from vitedge.models.spec import ModelSpec
from vitedge.pipeline.baselines import Baseline, BaselineTraining, build_baseline, load_baselines
from vitedge.pipeline.build import Pipeline, check_model_and_recipe
from vitedge.pipeline.recipe import Recipe
from vitedge.pipeline.run_folder import RunFolder, check_run_can_start
from vitedge.recipe_search.accuracy.criterion import criterion_for
from vitedge.recipe_search.strategies.shrink import shrink
from vitedge.recipe_search.strategies.sweep import sweep_sizes
from vitedge.runtime.hashing import content_key
from vitedge.support import defaults
from vitedge.support.allocator import keep_freed_memory
from vitedge.support.constraints import Constraints
from vitedge.support.errors import InputError
from vitedge.support.progress import log
from vitedge.targets import Target, find_target
from vitedge.targets.harness import Harness
from vitedge.training.settings import Finetuning
from vitedge.training.supervised import probe
from vitedge.training.task import Task

REFERENCE = "original"


@dataclass(frozen=True)
class Request:
    """The arguments, once all has been checked that needs no model and no image."""

    spec: ModelSpec
    data: Path
    out: Path
    target: Target
    constraints: Constraints
    options: JobOptions

    @classmethod
    def checked(
        cls, model: PathLike, data: PathLike, out: PathLike, options: JobOptions, command: str
    ) -> Self:
        constraints, spec = constraints_of(options), model_spec(model, options)
        target = find_target(options["target"], options["precision"])
        images = as_path(data), as_path(options["calibration"])
        check_run_can_start(as_path(out), spec.name, command, *images)
        return cls(spec, as_path(data), as_path(out), target, constraints, options)

    def split(self, needs_labels: bool) -> Split:
        options = self.options
        calibration, group_by = as_path(options["calibration"]), options["group_by"]
        return split_images(self.data, calibration, group_by, needs_labels, options["label_column"])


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
    baselines: list[Baseline] = field(default_factory=list)
    baseline_training: BaselineTraining | None = None

    @classmethod
    def load(
        cls, request: Request, harness: Harness, needs_labels: bool, may_teach: bool = False
    ) -> Self:
        """If it `may_teach`, a model that lacks most of the classes gets a head for them."""
        keep_freed_memory()
        constraints, options = request.constraints, request.options
        split = request.split(needs_labels or bool(constraints.ok_class))
        source = request.spec.load(needs_classifier=not may_teach)
        names = {image.class_name for image in split.score}
        if lacks := may_teach and not knows_most(names, source.card.labels, source.card.synsets):
            split = split if split.labelled else request.split(needs_labels=True)
            _give_classes(source, split, request.spec.framing)
        elif options["calibration"] and not (split.labelled or source.card.synsets):
            # Baselines have yet to learn these classes. Without usable labels they are only timed.
            with suppress(InputError):
                split = request.split(needs_labels=True)
        if (gate := source.card.gate) and constraints.ok_class is None and split.labelled:
            constraints = replace(constraints, ok_class=gate.ok_class, max_escape=gate.max_escape)
        task, warnings = Task(split.labelled, constraints), [*harness.warnings]
        pipeline = Pipeline(split.fit, harness.target, task, partial(shrink, harness))
        score = draw(split.score, options["limit"])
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
        self.baselines = load_baselines(specs, source, split, [REFERENCE, *names], target)
        images = dict.fromkeys([*self.score, *split.fit])
        reads_labels = reads_labels or self.lacked_classes or self.constraints.ok_class is not None
        if split.labelled and reads_labels:
            class_names(split)
            self.warnings += class_warnings(split)
            images |= dict.fromkeys(split.labelled)
        check_readable(list(images), source.card.preprocessing)
        self.warnings += calibration_warnings(split.fit) + scoring_warnings(self.score)
        for recipe in recipes:
            self.pipeline.check_task(source, recipe)
        log.info(split.description)
        overlap = overlap_warning(self.score, source.card.fitted_on)
        for warning in filter(None, [*self.warnings, overlap]):
            log.warning(warning)

    def key(self, build_key: str) -> str:
        """What decides the whole run, given what decides its bundle."""
        scored = [(image.digest, image.class_name) for image in self.score]
        baselines = [(baseline.name, baseline.model.identity()) for baseline in self.baselines]
        where, options = self.harness.conditions.key(), self.request.options
        shown = options["analysis"], options["images"]
        return content_key(build_key, scored, baselines, where, self.constraints.key(), shown)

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
        return Entry(REFERENCE, "reference", original, run.relative(original.folder))

    def build_baselines(self, run: RunFolder) -> list[Entry]:
        entries = []
        while self.baselines:
            baseline = self.baselines.pop(0)  # so that its weights are freed
            built, trouble = build_baseline(baseline, self.pipeline, run, self.baseline_training)
            entries += built
            self.warnings += trouble
        return entries

    def measure(self, entries: Sequence[Entry], run: RunFolder, is_chosen: bool = False) -> Results:
        """The original comes first, and then the compressed. One of those ends in `bundle/`.

        That is the first if it `is_chosen` already, by images that do not score.
        """
        measured = measure_variants(entries, self.score, self.harness)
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


def _give_classes(model: Model, split: Split, framing: Framing) -> None:
    """As `finetune` would. The head is fitted once all has been checked."""
    name = model.card.source.name
    if not split.labelled:
        raise InputError(
            f"{name} does not know the classes in --data, such as '{split.score[0].class_name}', "
            "and there are no labelled images to teach it with. Give --data a train/ folder, or "
            "drop --calibration, so that --data is split."
        )
    model.reset_head(class_names(split))
    model.card.preprocessing = framing.for_new_classes().applied_to(model.card.preprocessing)
    log.info("%s does not know these classes, so it first gets a head for them.", name)
