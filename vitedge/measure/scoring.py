"""Running a model over the scoring images, one at a time as it is timed and shipped."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Artifact
from vitedge.files import cache_root, content_key, staged
from vitedge.progress import log, track
from vitedge.targets.bench import Bench
from vitedge.version import __version__

SECONDS_BETWEEN_SAVES = 20


@dataclass(frozen=True)
class Answers:
    """For each image: its five likeliest classes, best first, and the first one's probability.

    `passed` is all false if the model has no pass/reject threshold.
    """

    best: np.ndarray
    scores: np.ndarray
    passed: np.ndarray


def answers_of(name: str, artifact: Artifact, images: Sequence[ImageFile], bench: Bench) -> Answers:
    table = _table(name, artifact, images, bench)
    return Answers(table[:, 2:].astype(int), table[:, 0], table[:, 1] == 1)


def _table(name: str, artifact: Artifact, images: Sequence[ImageFile], bench: Bench) -> np.ndarray:
    """It is cached by all that decides it, even if the scoring is cut short."""
    key = content_key(
        __version__,
        asdict(bench.as_run(name, artifact)) | {"name": None, "file": None},
        [image.digest for image in images],
        bench.conditions.key(),
    )
    cached = cache_root() / "scores" / f"{key}.npy"
    rows = np.load(cached).tolist() if cached.is_file() else []
    if not (left := images[len(rows) :]):
        log.info("Scores of %s are cached.", name)
        return np.array(rows)
    log.info("Scoring %s on %d images.", name, len(left))
    saved = time.monotonic()
    try:
        answers = bench.classify(name, artifact, left)
        for best, score, passed in track(answers, f"Scoring {name}", len(left)):
            rows.append([score, bool(passed), *best])
            if time.monotonic() - saved > SECONDS_BETWEEN_SAVES:
                _store(cached, np.array(rows))
                saved = time.monotonic()
    finally:
        _store(cached, np.array(rows))
    return np.array(rows)


def _store(path: Path, answers: np.ndarray) -> None:
    try:
        with staged(path) as staging, staging.open("wb") as file:
            np.save(file, answers)
    except OSError as error:
        log.warning("The scores were not cached (%s). Set VITEDGE_CACHE to a folder.", error)
