"""`compress`: the main job."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vitedge import defaults
from vitedge.api.arguments import PathLike, as_path, check_counts
from vitedge.baselines import Baseline, build_baseline, load_baselines
from vitedge.data.folders import ImageFile, check_readable
from vitedge.data.labels import class_indices
from vitedge.data.roles import Split, draw, overlap_warning, split_images
from vitedge.errors import InputError
from vitedge.files import content_key
from vitedge.measure.comparison import Comparison, Entry, compare
from vitedge.measure.results import DataUsed, Results
from vitedge.measure.verdict import judge_budget, recommend, verdict
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.pipeline import build, check_plan, check_recipe
from vitedge.progress import log
from vitedge.recipe import Recipe, load_recipe
from vitedge.run_folder import check_out, open_run
from vitedge.targets import find_target
from vitedge.targets.bench import Bench, open_bench
from vitedge.version import __version__

REFERENCE = "original"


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
    limit: int | None = None,
    threads: int | None = None,
    weights: PathLike | None = None,
) -> Results:
    """Compress `model` by `recipe`, measure it beside the original and `baselines`, write `out`.

    `precision` is that of the original, and of whatever the recipe leaves in float.
    A missed `max_drop` is no error: see `budget.met` in the results.
    """
    data, out, calibration = as_path(data), as_path(out), as_path(calibration)
    check_counts(limit=limit, threads=threads)
    if max_drop is not None and not 0 <= max_drop <= 100:
        raise InputError(f"--max-drop is {max_drop:g}. Give top-1 points from 0 to 100, such as 1.")
    where, plan = find_target(target, precision), load_recipe(recipe)
    check_recipe(plan, where)
    check_out(out, data, calibration)
    with open_bench(where, threads, device, device_python, may_stand_in=True) as bench:
        split = split_images(data, calibration)
        job = _Job(str(model), plan, split, draw(split.score, limit), bench, max_drop)
        return job.run(as_path(weights), baselines, out)


@dataclass(frozen=True)
class _Job:
    model: str
    plan: Recipe
    split: Split
    score: list[ImageFile]
    bench: Bench
    max_drop: float | None

    def run(self, weights: Path | None, baselines: Sequence[str], out: Path) -> Results:
        plan, split, target = self.plan, self.split, self.bench.target
        source = load_model(self.model, weights)
        source.require_classifier()
        check_plan(source, plan, target)
        class_indices(split.score, source.card.labels, source.card.synsets)
        name = f"{REFERENCE}-compressed" if plan.name == REFERENCE else plan.name
        is_imagenet = bool(source.card.synsets)
        rivals = load_baselines(baselines, self.score, is_imagenet, [REFERENCE, name], target)
        check_readable([*self.score, *split.fit])
        log.info(split.description)
        warnings = self.bench.warnings
        for warning in filter(
            None, [*warnings, overlap_warning(self.score, source.card.fitted_on)]
        ):
            log.warning(warning)

        build_key, key = self._keys(source, rivals)
        with open_run(out, key) as run:
            if results := run.finished():
                return results
            run.reuse_bundle(build_key)
            # First, as the recipe then changes the model in place.
            original = build(source, Recipe(REFERENCE), split.fit, target, run.variant(REFERENCE))
            compressed = build(source, plan, split.fit, target, run.bundle)
            del source
            entries = [
                Entry(REFERENCE, "reference", original, run.relative(original.folder)),
                Entry(name, "compressed", compressed, run.relative(run.bundle)),
            ]
            for rival in rivals:
                built, trouble = build_baseline(rival, split.fit, target, run)
                entries += built
                warnings += trouble
            comparison = compare(entries, self.score, self.bench)
            used = _data_used(split, len(self.score), len(compressed.manifest.fitted_on))
            return run.finish(self._judge(comparison, used, warnings), compressed.manifest.recipe)

    def _keys(self, source: Model, rivals: list[Baseline]) -> tuple[str, str]:
        """What decides the bundle, and what decides the whole run."""
        fit = sorted((image.digest, image.class_name) for image in self.split.fit)
        made_for = self.bench.target.key()
        build_key = content_key(__version__, source.identity(), self.plan.record(), fit, made_for)
        return build_key, content_key(
            build_key,
            [(image.digest, image.class_name) for image in self.score],
            [(rival.name, rival.model.identity()) for rival in rivals],
            self.bench.conditions.key(),
            self.max_drop,
        )

    def _judge(self, comparison: Comparison, data: DataUsed, warnings: list[str]) -> Results:
        variants = comparison.variants
        reference, chosen = variants[:2]
        budget = judge_budget(chosen, self.max_drop)
        best = recommend(variants, chosen, self.max_drop)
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
