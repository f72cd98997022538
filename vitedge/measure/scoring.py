"""Running a model over the scoring images, one at a time as it is timed and shipped."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Artifact
from vitedge.files import content_key, staged
from vitedge.progress import log, track
from vitedge.targets.bench import Bench
from vitedge.version import __version__


def top_answers(
    name: str, artifact: Artifact, images: Sequence[ImageFile], bench: Bench
) -> np.ndarray:
    """Each image's five likeliest classes, best first.

    They are cached by all that decides them, even if the scoring is cut short.
    """
    key = content_key(
        __version__,
        asdict(bench.as_run(name, artifact)) | {"name": None, "file": None},
        [image.digest for image in images],
        bench.conditions.key(),
    )
    cached = _cache_folder() / f"{key}.npy"
    rows = np.load(cached).tolist() if cached.is_file() else []
    if not (left := images[len(rows) :]):
        log.info("Scores of %s are cached.", name)
        return np.array(rows)
    log.info("Scoring %s on %d images.", name, len(left))
    try:
        for best, _ in track(bench.classify(name, artifact, left), f"Scoring {name}", len(left)):
            rows.append(best)
    finally:
        _store(cached, np.array(rows))
    return np.array(rows)


def _store(path: Path, answers: np.ndarray) -> None:
    try:
        with staged(path) as staging, staging.open("wb") as file:
            np.save(file, answers)
    except OSError as error:
        log.warning("The scores were not cached (%s). Set VITEDGE_CACHE to a folder.", error)


def _cache_folder() -> Path:
    return Path(os.environ.get("VITEDGE_CACHE") or user_cache_path("vitedge")) / "scores"
