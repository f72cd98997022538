"""What `compress` and `search` share: the checks, the models to compare with, and the verdict."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from vitedge import defaults
from vitedge.analysis.explaining import Explainer
from vitedge.api.adapting import Given
from vitedge.baselines import Baseline, Care, build_baseline, care_for, load_baselines
from vitedge.data.classes import class_names, class_warnings
from vitedge.data.folders import ImageFile, check_readable
from vitedge.data.labels import class_indices
from vitedge.data.roles import Split, draw, overlap_warning, scoring_digest, split_images
from vitedge.demands import Demands
from vitedge.errors import InputError
from vitedge.export.artifact import Artifact
from vitedge.files import content_key
from vitedge.measure.comparison import Entry, compare
from vitedge.measure.results import DataUsed, Results
from vitedge.measure.verdict import choose, judge_budget, recommend, verdict
from vitedge.models.model import Model
from vitedge.pipeline import build, check_plan, check_task
from vitedge.progress import log
from vitedge.recipe import Recipe
from vitedge.run_folder import RunFolder, free_name
from vitedge.targets.bench import Bench
from vitedge.training.task import Task

REFERENCE = "original"


@dataclass(frozen=True)
class Images:
    """The user's images, as the command was given them."""

    data: Path
    calibration: Path | None
    group_by: str | None
    limit: int | None

    def split(self, needs_labels: bool) -> Split:
        return split_images(self.data, self.calibration, self.group_by, needs_labels)


@dataclass(frozen=True)
class Reporting:
    """What the report is to hold, and the command that repeats the run."""

    command: str
    analysis: bool
    images: bool


@dataclass
class Job:
    model: str
    source: Model
    split: Split
    score: list[ImageFile]
    task: Task
    bench: Bench
    rivals: list[Baseline]
    warnings: list[str]

    @classmethod
    def load(
        cls, given: Given, images: Images, demands: Demands, bench: Bench, needs_labels: bool
    ) -> Self:
        split = images.split(needs_labels or bool(demands.ok_class))
        source = given.load()
        if images.calibration and not (split.labelled or source.card.synsets):
            # Baselines have yet to learn these classes. Without usable labels they are only timed.
            with suppress(InputError):
                split = images.split(needs_labels=True)
        if (gate := source.card.gate) and demands.ok_class is None and split.labelled:
            demands = replace(demands, ok_class=gate.ok_class, max_escape=gate.max_escape)
        task, warnings = Task(split.labelled, demands), [*bench.warnings, *split.warnings]
        score = draw(split.score, images.limit)
        return cls(given.model, source, split, score, task, bench, [], warnings)

    def check(self, plans: Sequence[Recipe], baselines: Sequence[str]) -> None:
        """Refuse what cannot work, load the baselines, and log the warnings."""
        source, split, target = self.source, self.split, self.bench.target
        for plan in plans:
            check_plan(source, plan, target)
        class_indices(split.score, source.card.labels, source.card.synsets)
        taken = [REFERENCE, *map(variant_name, plans), *folder_names(plans)]
        self.rivals = load_baselines(baselines, source, split, taken, target)
        images = dict.fromkeys([*self.score, *split.fit])
        reads_labels = any(plan.reads_labels for plan in plans)
        if split.labelled and (reads_labels or self.task.demands.ok_class is not None):
            class_names(split)
            self.warnings += class_warnings(split)
            images |= dict.fromkeys(split.labelled)
        check_readable(list(images), source.card.preprocessing)
        for plan in plans:
            check_task(source, plan, self.task)
        log.info(split.description)
        overlap = overlap_warning(self.score, source.card.fitted_on)
        for warning in filter(None, [*self.warnings, overlap]):
            log.warning(warning)

    def key(self, build_key: str, reporting: Reporting) -> str:
        """What decides the whole run, given what decides its bundle."""
        return content_key(
            build_key,
            [(image.digest, image.class_name) for image in self.score],
            [(rival.name, rival.model.identity()) for rival in self.rivals],
            self.bench.conditions.key(),
            self.task.demands,
            (reporting.analysis, reporting.images),
        )

    def begin(self, run: RunFolder, plans: Sequence[Recipe]) -> tuple[Entry, Care | None]:
        """The original's entry, and how baselines learn. Both need the model as it was given."""
        self.task = task = replace(self.task, workspace=run.workspace)
        learns = any(rival.learns for rival in self.rivals)
        care = care_for(self.source, plans, task) if learns else None
        where = self.bench.target, run.variant(REFERENCE)
        original = build(self.source, Recipe(REFERENCE), self.split.fit, *where, task)
        return Entry(REFERENCE, "reference", original, run.relative(original.folder)), care

    def baselines(self, run: RunFolder, care: Care | None) -> list[Entry]:
        entries = []
        while self.rivals:
            parts = self.split.fit, self.bench.target, run, self.task, care
            built, trouble = build_baseline(self.rivals.pop(0), *parts)
            entries += built
            self.warnings += trouble
        return entries

    def judge(self, entries: Sequence[Entry], run: RunFolder, reporting: Reporting) -> Results:
        """The original comes first, and then the compressed. One of those ends in `bundle/`."""
        comparison, demands = compare(entries, self.score, self.bench), self.task.demands
        variants = comparison.variants
        own = [entry for entry in entries if entry.role != "baseline"]
        reference, chosen = variants[0], choose(variants[1 : len(own)], demands)
        if reporting.analysis:
            given = self.score, self.split.fit, self.task, self.bench, run
            Explainer(own, comparison, *given).explain(chosen if reporting.images else None)
        [artifact] = (entry.artifact for entry in own if entry.name == chosen.name)
        run.promote(artifact.folder)
        chosen.bundle = run.relative(run.bundle)
        budget = judge_budget(chosen, demands)
        best = recommend(variants, chosen, demands)
        return Results(
            model=self.model,
            target=self.bench.target.name,
            verdict=verdict(variants, chosen, budget, best),
            reference=reference.name,
            chosen=chosen.name,
            recommended=best.name,
            budget=budget,
            variants=variants,
            conditions=comparison.conditions,
            timed_runs=None if self.bench.stands_in else defaults.TIMED_RUNS,
            data=self._data_used(artifact.manifest.fitted_on),
            warnings=self.warnings + comparison.warnings,
        )

    def _data_used(self, fitted_on: Sequence[str]) -> DataUsed:
        scored, split = len(self.score), self.split
        limited = f" {scored} of the {len(split.score)} were drawn for scoring."
        description = split.description + (limited if scored < len(split.score) else "")
        return DataUsed(
            description=description,
            scoring_images=scored,
            fitting_images=len(set(fitted_on).difference(image.clip for image in split.fit)),
            digest=scoring_digest(self.score),
        )


def compressed_entry(plan: Recipe, artifact: Artifact, run: RunFolder) -> Entry:
    return Entry(variant_name(plan), "compressed", artifact, run.relative(artifact.folder))


def variant_name(plan: Recipe) -> str:
    return f"{REFERENCE}-compressed" if plan.name == REFERENCE else plan.name


def folder_names(plans: Sequence[Recipe]) -> list[str]:
    """Under `variants/`, for when there are several."""
    names = [REFERENCE]
    for plan in plans:
        names.append(free_name(variant_name(plan), names))
    return names[1:]
