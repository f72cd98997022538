"""`predict`: what the bundle's own script does, from Python."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from vitedge.api.arguments import PathLike, as_path, check_counts
from vitedge.api.placing import choose_target, cpu_notice
from vitedge.data.folders import ImageFile, check_readable, image_file
from vitedge.errors import InputError
from vitedge.export.artifact import Artifact, open_artifact
from vitedge.models.names import find_bundle
from vitedge.progress import log
from vitedge.runtime.images import expand_paths
from vitedge.runtime.prediction import Prediction
from vitedge.targets import Target
from vitedge.targets.bench import open_bench


def predict(
    bundle: PathLike,
    images: PathLike | Sequence[PathLike],
    *,
    target: str | None = None,
    device: str | None = None,
    device_python: str | None = None,
    threads: int | None = None,
) -> Iterator[Prediction]:
    """Classify image files, and the images in folders, one at a time."""
    check_counts(threads=threads)
    folder = find_bundle(bundle)
    if not folder:
        raise InputError(
            f"{bundle} is not a bundle: it has no manifest.json. Give the `bundle` folder of a "
            "run, or make one with `vitedge export MODEL --out DIR`."
        )
    artifact = open_artifact(folder)
    where = choose_target(target, device, None, [artifact])
    given = [images] if isinstance(images, PathLike) else images
    paths = expand_paths([as_path(path) for path in given])
    if notice := cpu_notice(str(bundle), artifact, where.engine):
        log.warning(notice)
    return _predictions(artifact, paths, where, device, device_python, threads)


def _predictions(
    artifact: Artifact,
    paths: list[Path],
    target: Target,
    device: str | None,
    device_python: str | None,
    threads: int | None,
) -> Iterator[Prediction]:
    name = str(artifact.folder)
    with open_bench(target, threads, device, device_python) as bench:
        # Only what is copied needs a hash. A damaged file is met here, where it has its name.
        images = [image_file(path) if device else ImageFile(path, str(path)) for path in paths]
        check_readable(images if device else [])
        bench.prepare(name, artifact)
        answers = bench.classify(name, artifact, images)
        for path, (best, score, passed) in zip(paths, answers, strict=True):
            yield Prediction(str(path), best[0], artifact.manifest.labels[best[0]], score, passed)
