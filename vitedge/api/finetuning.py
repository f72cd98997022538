"""`finetune`: a model for the user's own classes."""

from vitedge import defaults
from vitedge.api.arguments import PathLike, as_path, check_counts
from vitedge.data.folders import check_readable
from vitedge.data.roles import split_images
from vitedge.errors import InputError
from vitedge.export.onnx_file import check_exportable
from vitedge.files import content_key
from vitedge.measure.comparison import Entry, compare
from vitedge.measure.results import DataUsed, Results
from vitedge.measure.verdict import lone_verdict
from vitedge.models.loading import load_model
from vitedge.pipeline import build
from vitedge.progress import log
from vitedge.recipe import Recipe
from vitedge.run_folder import check_out, open_run
from vitedge.targets.bench import this_cpu
from vitedge.training.heads import class_names, give_new_head
from vitedge.training.probe import fit_head
from vitedge.version import __version__

MODES = ("probe",)


def finetune(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    mode: str = "probe",
    threads: int | None = None,
    weights: PathLike | None = None,
) -> Results:
    """Give `model` a new head for the classes in `data`, score it, and write `out`."""
    data, out = as_path(data), as_path(out)
    check_counts(threads=threads)
    if mode not in MODES:
        raise InputError(f"--mode {mode} is not available. Use {' or '.join(MODES)}.")
    bench = this_cpu(threads)
    check_out(out, data)
    split = split_images(data)
    labels = class_names(split)
    source = load_model(model, as_path(weights))
    check_exportable(source)
    roles = [sorted((image.digest, image.class_name) for image in part) for part in split.roles]
    key = content_key(mode, __version__, source.identity(), roles, bench.conditions.key())
    head = give_new_head(source, labels)
    check_readable([*split.score, *split.fit])
    log.info(split.description)

    with open_run(out, key) as run:
        if results := run.finished():
            return results
        if not run.bundle.exists():
            fit_head(source, head, split.fit)
        artifact = build(source, Recipe(mode), split.fit, bench.target, run.bundle)
        entry = Entry(mode, "reference", artifact, run.relative(run.bundle))
        comparison = compare([entry], split.score, bench)
        used = DataUsed(
            description=split.description,
            scoring_images=len(split.score),
            fitting_images=len(split.fit),
        )
        results = Results(
            model=str(model),
            verdict=lone_verdict(comparison.variants[0], len(split.score)),
            reference=mode,
            chosen=mode,
            recommended=mode,
            variants=comparison.variants,
            conditions=comparison.conditions,
            timed_runs=defaults.TIMED_RUNS,
            data=used,
            warnings=comparison.warnings,
        )
        return run.finish(results, artifact.manifest.recipe)
