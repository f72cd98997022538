"""Telling, without labels, whether new images differ from those that a bundle was made with."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Iterable, Iterator

import numpy as np

from .composition import Composition, Prepared
from .decoding import MAX_KNOWN_NOVELTY
from .errors import InputError
from .inputs.files import expand_paths, is_clip
from .inputs.images import Frame, camera_frame, frames
from .inputs.preprocessing import Preprocessing
from .machine import prefetch

# What is measured of each image, and the words for less and for more of it. Less novelty is fine.
MEASURES = {
    "novelty": (None, "less familiar"),
    "brightness": ("darker", "brighter"),
    "sharpness": ("blurrier", "sharper or noisier"),
}
# The chance of a false alarm from each of the four tests.
SIGNIFICANCE = 0.005
# With many images any difference is significant, so a shift must also be at least this large.
LEAST_SHIFT = 0.2
# So many times the expected rate is still allowed, or more if the threshold rests on few images.
RATE_MARGIN = 2
FEW_IMAGES = 50
# Neighbouring frames say nothing new.
CLIP_STRIDE = 30
ONE_FRAME = (1,), (3,), (4,)
DRIFTED = 3


@dataclass(frozen=True)
class Familiar:
    """Of so many `images`, the `quantiles` of each measure. The share `rate` of them is unknown."""

    rate: float
    images: int
    quantiles: dict[str, list[float]]

    @property
    def expected_rate(self) -> float:
        """Even the most novel of so few images may not be rare enough."""
        return max(self.rate, 1 / (self.images + 1))

    def is_exceeded(self, rate: float, count: int) -> bool:
        """Whether `count` images are unknown significantly too often, by Chernoff's bound."""
        beyond = self.expected_rate * self.images
        upper_bound = (beyond + 2.6 * math.sqrt(beyond) + 2) / self.images  # Poisson's, at 99.5%
        if rate <= (allowed := max(RATE_MARGIN * self.rate, upper_bound)):
            return False
        pairs = (rate, allowed), (1 - rate, 1 - allowed)
        divergence = sum(ours * math.log(ours / theirs) for ours, theirs in pairs if ours)
        return count * divergence > -math.log(SIGNIFICANCE)


@dataclass(frozen=True)
class Drift:
    """`causes` say how the images differ, if they do. Rates are shares of 1.

    Each of `shifts` is a Kolmogorov-Smirnov distance, below zero where the measure has fallen. One
    counts from `shift_limit` up.
    """

    drifted: bool
    causes: list[str]
    images: int
    unknown_rate: float
    expected_rate: float
    shifts: dict[str, float]
    shift_limit: float

    def __str__(self) -> str:
        subject = f"These {self.images} images" if self.images > 1 else "This image"
        found = f"{subject} show{'s' * (self.images == 1)} no drift."
        if self.drifted:
            found = f"{subject} drifted: {', '.join(self.causes)}."
        elif self.images < FEW_IMAGES:
            found += " That is too few to tell much; give 100 or more."
        rates = f"{self.unknown_rate:.1%}, against {self.expected_rate:.1%} of familiar images"
        return f"{found} The unknown rate is {rates}."


def appearance(pixels: np.ndarray, preprocessing: Preprocessing) -> tuple[float, float]:
    """The mean level, and the mean step between neighbouring pixels as a share of the contrast."""
    grey = np.tensordot(preprocessing.std, pixels, 1) / 3 + np.mean(preprocessing.mean)
    steps = sum(np.abs(np.diff(grey, axis=axis)).sum() for axis in (0, 1)) / (2 * grey.size)
    return float(grey.mean()), float(steps / (grey.std() + 1 / 255))


def detect_drift(rows: np.ndarray, familiar: Familiar) -> Drift:
    """`rows` hold each image's `MEASURES`."""
    if not (count := len(rows)):
        raise InputError("There are no images to look for drift in. Give about 100.")
    spread = math.sqrt(math.log(2 / SIGNIFICANCE) / 2 * (1 / count + 1 / familiar.images))
    limit, shifts, causes = max(spread, LEAST_SHIFT), {}, []
    rate = float(np.mean(~(rows[:, 0] <= MAX_KNOWN_NOVELTY)))
    if familiar.is_exceeded(rate, count):
        causes.append("more often unknown")
    for (name, words), values in zip(MEASURES.items(), rows.T):
        shifts[name] = shift = _shift(np.sort(values), np.array(familiar.quantiles[name]))
        if abs(shift) > limit and (word := words[shift > 0]):
            causes.append(word)
    return Drift(bool(causes), causes, count, rate, familiar.expected_rate, shifts, limit)


def _shift(new: np.ndarray, old: np.ndarray) -> float:
    """Both are sorted."""
    points = np.concatenate([new, old])
    below_new, below_old = (np.searchsorted(x, points, "right") / len(x) for x in (new, old))
    gaps = below_old - below_new
    return float(gaps[np.abs(gaps).argmax()])


def prepared_from(
    images: Iterable[Frame | str | os.PathLike[str]],
    loaded: Composition,
    order: str,
    bits: int | None,
) -> Iterator[Prepared]:
    """A frame is used before the next is taken, as a camera may fill the same array again."""
    if isinstance(images, np.ndarray) and (images.ndim == 2 or images.shape[2:] in ONE_FRAME):
        raise InputError("That is one frame, and drift shows only in many. Give a list of them.")
    given: Iterable[Any] = [images] if _is_path(images) else images
    usual_bits = loaded.model.preprocessing.bits
    for are_paths, some in groupby(given, _is_path):
        if are_paths:
            yield from _from_files(expand_paths(list(map(Path, some))), loaded)
        else:
            yield from (loaded.prepare(camera_frame(x, order, bits, usual_bits)) for x in some)


def _is_path(given: object) -> bool:
    return isinstance(given, (str, os.PathLike))


def _from_files(files: list[Path], loaded: Composition) -> Iterator[Prepared]:
    for are_clips, paths in groupby(files, is_clip):
        if are_clips:
            sampled = (frame for path in paths for frame in frames(path, CLIP_STRIDE))
            yield from (loaded.prepare(frame.image()) for frame in sampled)
        else:
            yield from prefetch(loaded.load, paths)
