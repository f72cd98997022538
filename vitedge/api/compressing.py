"""`compress`: the main job."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vitedge import defaults
from vitedge.api.adapting import given_model
from vitedge.api.arguments import PathLike, as_path, check_counts
from vitedge.baselines import Baseline, build_baseline, care_for, load_baselines
from vitedge.data.classes import class_names, class_warnings
from vitedge.data.folders import ImageFile, check_readable
from vitedge.data.labels import class_indices
from vitedge.data.roles import Split, draw, overlap_warning, split_images
from vitedge.demands import Demands
from vitedge.errors import InputError
from vitedge.files import content_key
from vitedge.heap import keep_freed_memory
from vitedge.measure.comparison import Comparison, Entry, compare
from vitedge.measure.results import DataUsed, Results
from vitedge.measure.verdict import judge_budget, recommend, verdict
from vitedge.models.model import Model
from vitedge.passes.shrink import Shrink
from vitedge.pipeline import build, check_plan, check_recipe, check_task
from vitedge.progress import log
from vitedge.recipe import Recipe, load_recipe
from vitedge.run_folder import check_out, open_run
from vitedge.targets import find_target
from vitedge.targets.bench import Bench, open_bench
from vitedge.training.task import Task
from vitedge.training.team import shared_with_helpers
from vitedge.version import __version__

REFERENCE = "original"


@shared_with_helpers
def compress(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    calibration: PathLike | None = None,
    recipe: PathLike = defaults.RECIPE,
    target: str = defaults.TARGET,
    device: str | None = None,
    device_python: str | None = None,
    precision: str | None = None,
    baselines: Sequence[str] = defaults.BASELINES,
    max_drop: float | None = None,
    max_class_drop: float | None = None,
    ok_class: str | None = None,
    max_escape: float | None = None,
    group_by: str | None = None,
    limit: int | None = None,
    threads: int | None = None,
    weights: PathLike | None = None,
    labels: PathLike | None = None,
    roi: Sequence[float] | None = None,
    resize: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Results:
    """Compress `model` by `recipe`, measure it beside the original and `baselines`, write `out`.

    `precision` is that of the original, and of whatever the recipe leaves in float.
    A missed budget is no error: see `budget.met` in the results.
    """
    data, out, calibration = as_path(data), as_path(out), as_path(calibration)
    check_counts(limit=limit, threads=threads)
    demands = Demands(max_drop, max_class_drop, ok_class, max_escape)
    given = given_model(model, weights, labels, roi, resize, mean, std)
    where, plan = find_target(target, precision), load_recipe(recipe)
    check_recipe(plan, where)
    check_out(out, data, calibration)
    keep_freed_memory()
    with open_bench(where, threads, device, device_python, may_stand_in=True) as bench:
        split = split_images(data, calibration, group_by, plan.reads_labels or bool(ok_class))
        source = given.load()
        if calibration and not (split.labelled or source.card.synsets):
            # Baselines have yet to learn these classes. Without usable labels they are only timed.
            with suppress(InputError):
                split = split_images(data, calibration, group_by, needs_labels=True)
        job = _Job(given.model, plan, split, draw(split.score, limit), bench)
        return job.run(source, demands, baselines, out)


@dataclass(frozen=True)
class _Job:
    model: str
    plan: Recipe
    split: Split
    score: list[ImageFile]
    bench: Bench

    def run(self, source: Model, demands: Demands, baselines: Sequence[str], out: Path) -> Results:
        plan, split, target = self.plan, self.split, self.bench.target
        if (gate := source.card.gate) and demands.ok_class is None and split.labelled:
            demands = replace(demands, ok_class=gate.ok_class, max_escape=gate.max_escape)
        task = Task(split.labelled, demands)
        name = f"{REFERENCE}-compressed" if plan.name == REFERENCE else plan.name
        check_plan(source, plan, target)
        class_indices(self.split.score, source.card.labels, source.card.synsets)
        rivals = load_baselines(baselines, source, split, [REFERENCE, name], target)
        warnings = self._check_images(source, task)

        build_key, key = self._keys(source, rivals, demands)
        with open_run(out, key) as run:
            if results := run.finished():
                return results
            run.reuse_bundle(build_key)
            task = replace(task, workspace=run.workspace)
            # These come first, as the recipe then changes the model in place.
            care = care_for(source, plan, task) if any(rival.learns for rival in rivals) else None
            original = build(
                source, Recipe(REFERENCE), split.fit, target, run.variant(REFERENCE), task
            )
            compressed = build(source, plan, split.fit, target, run.bundle, task)
            source.network.to("meta")  # frees the weights before measuring
            entries = [
                Entry(REFERENCE, "reference", original, run.relative(original.folder)),
                Entry(name, "compressed", compressed, run.relative(run.bundle)),
            ]
            for rival in rivals:
                built, trouble = build_baseline(rival, split.fit, target, run, task, care)
                entries += built
                warnings += trouble
            comparison = compare(entries, self.score, self.bench)
            used = _data_used(split, len(self.score), len(compressed.manifest.fitted_on))
            results = self._judge(comparison, demands, used, warnings)
            return run.finish(results, compressed.manifest.recipe)

    def _check_images(self, source: Model, task: Task) -> list[str]:
        """Give the warnings, which are also logged now."""
        split, warnings = self.split, [*self.bench.warnings, *self.split.warnings]
        images = dict.fromkeys([*self.score, *split.fit])
        if split.labelled and (self.plan.reads_labels or task.demands.ok_class is not None):
            class_names(split)
            warnings += class_warnings(split)
            images |= dict.fromkeys(split.labelled)
        check_readable(list(images), source.card.preprocessing)
        check_task(source, self.plan, task)
        log.info(split.description)
        for warning in filter(
            None, [*warnings, overlap_warning(self.score, source.card.fitted_on)]
        ):
            log.warning(warning)
        return warnings

    def _keys(self, source: Model, rivals: list[Baseline], demands: Demands) -> tuple[str, str]:
        """What decides the bundle, and what decides the whole run."""
        is_searched = any(isinstance(step, Shrink) for step in self.plan.passes)
        shaping = demands if is_searched else (demands.ok_class, demands.max_escape)
        inputs = source.identity(), self.plan.record(), self.split.key(), shaping
        build_key = content_key(__version__, inputs, self.bench.target.key())
        return build_key, content_key(
            build_key,
            [(image.digest, image.class_name) for image in self.score],
            [(rival.name, rival.model.identity()) for rival in rivals],
            self.bench.conditions.key(),
            demands,
        )

    def _judge(
        self, comparison: Comparison, demands: Demands, data: DataUsed, warnings: list[str]
    ) -> Results:
        variants = comparison.variants
        reference, chosen = variants[:2]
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
            data=data,
            warnings=warnings + comparison.warnings,
        )


def _data_used(split: Split, scored: int, fitted: int) -> DataUsed:
    limited = f" {scored} of the {len(split.score)} were drawn for scoring."
    description = split.description + (limited if scored < len(split.score) else "")
    return DataUsed(description=description, scoring_images=scored, fitting_images=fitted)
