"""`compress`: the main job."""

from collections.abc import Sequence

from vitedge import defaults
from vitedge.api.arguments import PathLike, as_path, check_counts
from vitedge.baselines import build_baseline, load_baselines
from vitedge.data.folders import check_readable
from vitedge.data.labels import class_indices
from vitedge.data.roles import Split, draw, overlap_warning, split_images
from vitedge.errors import InputError
from vitedge.export.onnx_file import check_exportable
from vitedge.files import content_key
from vitedge.measure.comparison import Entry, compare
from vitedge.measure.results import DataUsed, Results, Variant
from vitedge.measure.verdict import judge_budget, recommend, verdict
from vitedge.models.loading import load_model
from vitedge.pipeline import build
from vitedge.progress import log
from vitedge.recipe import Recipe, load_recipe
from vitedge.run_folder import check_out, open_run
from vitedge.targets import find_target
from vitedge.targets.base import Conditions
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
    baselines: Sequence[str] = defaults.BASELINES,
    max_drop: float | None = None,
    limit: int | None = None,
    threads: int | None = None,
    weights: PathLike | None = None,
) -> Results:
    """Compress `model` by `recipe`, measure it beside the original and `baselines`, write `out`.

    A missed `max_drop` is no error: see `budget.met` in the results.
    """
    data, out, calibration = as_path(data), as_path(out), as_path(calibration)
    check_counts(limit=limit, threads=threads)
    if max_drop is not None and not 0 <= max_drop <= 100:
        raise InputError(f"--max-drop is {max_drop:g}. Give top-1 points from 0 to 100, such as 1.")
    where, plan = find_target(target), load_recipe(recipe)
    conditions = where.conditions(threads)
    check_out(out, data, calibration)
    split = split_images(data, calibration)
    score = draw(split.score, limit)
    source = load_model(model, as_path(weights))
    source.require_classifier()
    check_exportable(source)
    plan.check(source)
    class_indices(split.score, source.card.labels, source.card.synsets)
    name = f"{REFERENCE}-compressed" if plan.name == REFERENCE else plan.name
    rivals = load_baselines(baselines, score, bool(source.card.synsets), [REFERENCE, name])
    check_readable([*score, *split.fit])
    log.info(split.description)
    if overlap := overlap_warning(score, source.card.fitted_on):
        log.warning(overlap)

    fit = sorted((image.digest, image.class_name) for image in split.fit)
    build_key = content_key(__version__, source.identity(), plan.record(), fit, where.name)
    key = content_key(
        build_key,
        [(image.digest, image.class_name) for image in score],
        [(rival.name, rival.model.identity()) for rival in rivals],
        conditions.model_dump(),
        max_drop,
    )
    with open_run(out, key) as run:
        if results := run.finished():
            return results
        run.reuse_bundle(build_key)
        # First, as the recipe then changes the model in place.
        original = build(source, Recipe(REFERENCE), split.fit, where, run.variant(REFERENCE))
        compressed = build(source, plan, split.fit, where, run.bundle)
        del source
        entries = [
            Entry(REFERENCE, "reference", original, run.relative(original.folder)),
            Entry(name, "compressed", compressed, run.relative(run.bundle)),
        ]
        warnings = []
        for rival in rivals:
            built, trouble = build_baseline(rival, split.fit, where, run)
            entries += built
            warnings += trouble
        comparison = compare(entries, score, where, conditions.threads)
        used = _data_used(split, len(score), len(compressed.manifest.fitted_on))
        warnings += comparison.warnings
        results = _judge(str(model), comparison.variants, max_drop, conditions, used, warnings)
        return run.finish(results, compressed.manifest.recipe)


def _data_used(split: Split, scored: int, fitted: int) -> DataUsed:
    limited = f" {scored} of the {len(split.score)} were drawn for scoring."
    description = split.description + (limited if scored < len(split.score) else "")
    return DataUsed(description=description, scoring_images=scored, fitting_images=fitted)


def _judge(
    model: str,
    variants: list[Variant],
    max_drop: float | None,
    conditions: Conditions,
    data: DataUsed,
    warnings: list[str],
) -> Results:
    reference, chosen = variants[:2]
    budget = judge_budget(chosen, max_drop)
    best = recommend(variants, chosen, max_drop)
    return Results(
        model=model,
        verdict=verdict(variants, chosen, budget, best),
        reference=reference.name,
        chosen=chosen.name,
        recommended=best.name,
        budget=budget,
        variants=variants,
        conditions=conditions,
        timed_runs=defaults.TIMED_RUNS,
        data=data,
        warnings=warnings,
    )
