"""`evaluate` and `benchmark`. A bundle's own file is run; any other model is exported first."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from vitedge import defaults
from vitedge.api.arguments import PathLike, as_path, check_counts
from vitedge.data.folders import ImageFile, check_readable
from vitedge.data.labels import class_indices
from vitedge.data.roles import draw, overlap_warning, scoring_images
from vitedge.errors import InputError
from vitedge.export.artifact import Artifact, open_artifact
from vitedge.measure.accuracy import accuracy, chance_warning
from vitedge.measure.latency import time_files
from vitedge.measure.results import Evaluation, Timing
from vitedge.measure.scoring import top_answers
from vitedge.models.names import find_bundle
from vitedge.progress import log
from vitedge.targets import Target, find_target


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    target: str = defaults.TARGET,
    limit: int | None = None,
    threads: int | None = None,
    weights: PathLike | None = None,
) -> Evaluation:
    """Top-1 and top-5 on `data/val`, or on the whole of `data` if it is not split."""
    check_counts(limit=limit, threads=threads)
    where = find_target(target)
    conditions = where.conditions(threads)
    images = draw(scoring_images(as_path(data)), limit)
    with TemporaryDirectory() as scratch:
        artifact = _artifact_for(model, as_path(weights), images, where, Path(scratch, "bundle"))
        card = artifact.manifest
        truth = class_indices(images, card.labels, card.synsets)
        check_readable(images)
        if overlap := overlap_warning(images, card.fitted_on):
            log.warning(overlap)
        answers = top_answers(str(model), artifact, images, where, conditions.threads)
    measured = accuracy(answers, truth)
    warnings = [overlap, chance_warning(str(model), measured, len(card.labels))]
    return Evaluation(
        **dict(measured), conditions=conditions, warnings=[text for text in warnings if text]
    )


def benchmark(
    models: PathLike | Sequence[PathLike],
    *,
    target: str = defaults.TARGET,
    batch_size: int = 1,
    runs: int = defaults.TIMED_RUNS,
    threads: int | None = None,
    weights: PathLike | None = None,
) -> list[Timing]:
    """Time `models` in turns. A timm model whose weights cannot be had is timed without them."""
    check_counts(batch_size=batch_size, runs=runs, threads=threads)
    names = [str(models)] if isinstance(models, PathLike) else [str(model) for model in models]
    if not names or (weights and len(names) > 1):
        raise InputError("Name at least one model to time, and exactly one with --weights.")
    where = find_target(target)
    with TemporaryDirectory() as scratch:
        files = [
            (name, _file_for(name, as_path(weights), Path(scratch, f"{number}.onnx")))
            for number, name in enumerate(names)
        ]
        return time_files(files, where, where.conditions(threads).threads, batch_size, runs)


def _artifact_for(
    model: PathLike, weights: Path | None, images: list[ImageFile], target: Target, scratch: Path
) -> Artifact:
    if not weights and (bundle := find_bundle(model)):
        return open_artifact(bundle)
    # Imported late, so that a bundle is measured without loading torch.
    from vitedge.export.onnx_file import check_exportable
    from vitedge.models.loading import load_model
    from vitedge.pipeline import build
    from vitedge.recipe import Recipe

    source = load_model(model, weights)
    source.require_classifier()
    check_exportable(source)
    class_indices(images, source.card.labels, source.card.synsets)
    return build(source, Recipe(str(model)), [], target, scratch)


def _file_for(model: str, weights: Path | None, scratch: Path) -> Path:
    if not weights and (bundle := find_bundle(model)):
        return open_artifact(bundle).model_file
    from vitedge.export.onnx_file import check_exportable, write_onnx
    from vitedge.models.loading import load_model_or_architecture

    source = load_model_or_architecture(model, weights)
    check_exportable(source)
    log.info("Exporting %s.", model)
    write_onnx(source, scratch)
    return scratch
