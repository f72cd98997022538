"""Running an exported file over the scoring images, one at a time as it is timed and shipped."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from vitedge.data.batches import batches
from vitedge.data.folders import ImageFile
from vitedge.errors import VitedgeError
from vitedge.export.artifact import Artifact
from vitedge.files import content_key, staged
from vitedge.progress import log
from vitedge.targets import Target
from vitedge.version import __version__

ANSWERS_KEPT = 5
DECODED_AT_ONCE = 8


def top_answers(
    name: str, artifact: Artifact, images: Sequence[ImageFile], target: Target, threads: int
) -> np.ndarray:
    """Each image's five likeliest classes, best first. They are cached by all that decides them."""
    preprocessing = artifact.manifest.preprocessing
    key = content_key(
        __version__,
        artifact.sha256,
        asdict(preprocessing),
        [image.digest for image in images],
        target.conditions(threads).model_dump(),
    )
    cached = _cache_folder() / f"{key}.npy"
    if cached.is_file():
        log.info("Scores of %s are cached.", name)
        return np.asarray(np.load(cached))
    log.info("Scoring %s on %d images.", name, len(images))
    engine = target.load(artifact.model_file, threads)
    rows = []
    for pixels in batches(images, preprocessing, DECODED_AT_ONCE, f"Scoring {name}"):
        logits = np.concatenate([engine(image[None]) for image in pixels])
        if not np.isfinite(logits).all():
            raise VitedgeError(f"{name} gives logits that are not finite. Check its weights.")
        rows.append(np.argsort(-logits, axis=1, kind="stable")[:, :ANSWERS_KEPT].copy())
    answers = np.concatenate(rows)
    try:
        with staged(cached) as staging, staging.open("wb") as file:
            np.save(file, answers)
    except OSError as error:
        log.warning("The scores were not cached (%s). Set VITEDGE_CACHE to a folder.", error)
    return answers


def _cache_folder() -> Path:
    return Path(os.environ.get("VITEDGE_CACHE") or user_cache_path("vitedge")) / "scores"
