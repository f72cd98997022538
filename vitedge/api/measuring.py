"""`evaluate` and `benchmark`. A bundle's own file is run; any other model is exported first."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from vitedge import defaults
from vitedge.api.arguments import PathLike, as_path, check_counts, sustained_load
from vitedge.api.placing import choose_target, cpu_notice, open_bundles
from vitedge.data.folders import ImageFile, check_readable
from vitedge.data.labels import class_indices
from vitedge.data.roles import draw, overlap_warning, scoring_images
from vitedge.errors import InputError
from vitedge.export.artifact import Artifact
from vitedge.measure.accuracy import accuracy, chance_warning
from vitedge.measure.classes import calibration_error, class_figures, gate_figures
from vitedge.measure.clips import score_clips
from vitedge.measure.latency import sustain, time_models
from vitedge.measure.results import Evaluation, Timing
from vitedge.measure.scoring import answers_of
from vitedge.progress import log
from vitedge.runtime.finding import is_clip
from vitedge.runtime.watching import check_sampling
from vitedge.targets import Target
from vitedge.targets.bench import open_bench

# What needs torch is imported late, so that a bundle is measured without it.
if TYPE_CHECKING:
    from vitedge.models.model import Model


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    target: str | None = None,
    device: str | None = None,
    device_python: str | None = None,
    precision: str | None = None,
    limit: int | None = None,
    threads: int | None = None,
    weights: PathLike | None = None,
    labels: PathLike | None = None,
    roi: Sequence[float] | None = None,
    resize: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    stride: int = 1,
) -> Evaluation:
    """Top-1 and top-5 on `data/val`, or on the whole of `data` if it is not split.

    A clip is one answer, from every `stride`-th frame.
    """
    check_sampling(stride)
    check_counts(limit=limit, threads=threads)
    own = weights, labels, roi, resize, mean, std
    name, [bundle] = str(model), [None] if any(own) else open_bundles([model])
    where = choose_target(target, device, precision, [bundle])
    images = draw(scoring_images(as_path(data)), limit)
    with (
        open_bench(where, threads, device, device_python, may_stand_in=True) as bench,
        TemporaryDirectory() as scratch,
    ):
        folder = Path(scratch, "bundle")
        artifact = bundle or _export(_to_score(name, own, images), bench.target, folder)
        card = artifact.manifest
        truth = class_indices(images, card.labels, card.synsets)
        check_readable(images, card.preprocessing)
        notice = " ".join(bench.warnings) or cpu_notice(name, artifact, bench.engine)
        known = [overlap_warning(images, card.fitted_on), notice]
        for warning in filter(None, known):
            log.warning(warning)
        bench.prepare(name, artifact)
        if is_clip(images[0].path):
            answers, video = score_clips(name, artifact, images, truth, bench, stride)
        else:
            answers, video = answers_of(name, artifact, images, bench), None
    measured = accuracy(answers.best, truth)
    warnings = filter(None, [*known, chance_warning(name, measured, len(card.labels))])
    return Evaluation(
        **dict(measured),
        conditions=bench.conditions,
        warnings=list(warnings),
        calibration_error=calibration_error(answers, truth),
        gate=gate_figures(answers, truth, card.gate),
        classes=class_figures(answers, truth, card.labels),
        video=video,
    )


def benchmark(
    models: PathLike | Sequence[PathLike],
    *,
    target: str | None = None,
    device: str | None = None,
    device_python: str | None = None,
    precision: str | None = None,
    batch_size: int = 1,
    runs: int = defaults.TIMED_RUNS,
    duration: float | None = None,
    rate: float | None = None,
    deadline: float | None = None,
    frame_size: tuple[int, int] = defaults.FRAME_SIZE,
    threads: int | None = None,
    weights: PathLike | None = None,
) -> list[Timing]:
    """Time `models` in turns. A timm model whose weights cannot be had is timed without them.

    With `duration` seconds, each then runs a camera loop: `rate` frames a second of `frame_size`
    (width, height), each to be decided within `deadline` milliseconds.
    """
    check_counts(batch_size=batch_size, runs=runs, threads=threads)
    load = sustained_load(duration, rate, deadline, frame_size, batch_size)
    names = [str(models)] if isinstance(models, PathLike) else [str(model) for model in models]
    if not names or (weights and len(names) > 1):
        raise InputError("Name at least one model to time, and exactly one with --weights.")
    bundles = [None] if weights else open_bundles(names)
    where = choose_target(target, device, precision, bundles)
    with (
        open_bench(where, threads, device, device_python) as bench,
        TemporaryDirectory() as scratch,
    ):
        named = []
        for number, (name, bundle) in enumerate(zip(names, bundles, strict=True)):
            folder = Path(scratch, str(number))
            artifact = bundle or _export(_to_time(name, as_path(weights)), bench.target, folder)
            if notice := cpu_notice(name, artifact, bench.engine):
                log.warning(notice)
            named.append((name, artifact))
        engines = [bench.prepare(name, artifact, batch_size) for name, artifact in named]
        timings = time_models(named, bench, batch_size, runs)
        for timing, engine, (name, artifact) in zip(timings, engines, named, strict=True):
            timing.built_engine = engine
            timing.sustained = sustain(name, artifact, bench, load, frame_size) if load else None
    return timings


def _to_score(name: str, own: tuple[Any, ...], images: list[ImageFile]) -> "Model":
    from vitedge.api.adapting import given_model

    model = given_model(name, *own).load()
    class_indices(images, model.card.labels, model.card.synsets)
    return model


def _to_time(name: str, weights: Path | None) -> "Model":
    from vitedge.models.loading import load_model_or_architecture

    return load_model_or_architecture(name, weights)


def _export(model: "Model", target: Target, folder: Path) -> Artifact:
    from vitedge.export.onnx_file import check_exportable
    from vitedge.pipeline import build
    from vitedge.recipe import Recipe

    check_exportable(model)
    return build(model, Recipe(model.card.source.name), [], target, folder)
