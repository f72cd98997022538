"""`predict`: what the bundle's own script does, from Python."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from pathlib import Path

from vitedge.api.arguments import PathLike, as_path, check_counts
from vitedge.api.placing import choose_target, cpu_notice
from vitedge.data.folders import ImageFile, check_readable, image_file
from vitedge.errors import InputError
from vitedge.export.artifact import Artifact, open_artifact
from vitedge.models.names import find_bundle
from vitedge.progress import log
from vitedge.runtime.answers import Prediction, of_clip
from vitedge.runtime.finding import expand_paths, is_clip
from vitedge.runtime.watching import check_sampling
from vitedge.targets.bench import Bench, open_bench


def predict(
    bundle: PathLike,
    images: PathLike | Sequence[PathLike],
    *,
    target: str | None = None,
    device: str | None = None,
    device_python: str | None = None,
    threads: int | None = None,
    stride: int = 1,
    smooth: int = 1,
) -> Iterator[Prediction]:
    """Classify images, clips, and those in folders, one at a time.

    A clip gives a `FramePrediction` for every `stride`-th frame, averaged over the last `smooth`
    of them, and then a `ClipPrediction`.
    """
    check_sampling(stride, smooth)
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
    bench = open_bench(where, threads, device, device_python)
    return _predictions(artifact, paths, bench, stride, smooth)


def _predictions(
    artifact: Artifact,
    paths: list[Path],
    opening: AbstractContextManager[Bench],
    stride: int,
    smooth: int,
) -> Iterator[Prediction]:
    name, labels = str(artifact.folder), artifact.manifest.labels
    with opening as bench:
        # Only what is copied needs a hash. A damaged file is met here, where it has its name.
        is_copied = bench.host.name is not None
        inputs = [image_file(path) if is_copied else ImageFile(path, str(path)) for path in paths]
        check_readable(inputs if is_copied else [])
        bench.prepare(name, artifact)
        for are_clips, group in groupby(inputs, lambda each: is_clip(each.path)):
            some = list(group)
            if are_clips:
                done = 0
                for record in bench.watch(name, artifact, some, stride, smooth):
                    yield of_clip(str(some[done].path), record, labels)
                    done += "frames" in record
            else:
                answers = bench.classify(name, artifact, some)
                for image, (best, score, passed) in zip(some, answers, strict=True):
                    yield Prediction(str(image.path), best[0], labels[best[0]], score, passed)
