"""How unlike the familiar images one is: its features' cosine distance to the nearest prototype.

The prototypes are class means (Mensink et al., 2013), or k-means centres where there are no
classes. The threshold is a conformal quantile, of images that were left out of the prototypes.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.cluster.vq import kmeans2

FOLDS = 10
IMAGES_PER_PROTOTYPE = 15
# Each costs time on every frame. A class always gets one, however many there are.
MAX_PROTOTYPES, MAX_BLANK_PROTOTYPES = 96, 32
# Whatever is nearer to a blank than to any familiar prototype has that gap added, this many times.
BLANK_WEIGHT = 10.0
# Added to the novelty of an image whose very pixels are blank, or noise.
BLANK_NOVELTY = 10.0
TINY = 1e-12
LEAST_THRESHOLD = 1e-5


@dataclass(frozen=True)
class NoveltyTest:
    """`prototypes` and `blanks` are rows of about unit length. Above 1, an image is unknown."""

    prototypes: np.ndarray
    blanks: np.ndarray
    threshold: float = 1.0

    def __call__(self, features: np.ndarray) -> np.ndarray:
        directions = _unit(features)
        nearest, blank = ((directions @ each.T).max(1) for each in (self.prototypes, self.blanks))
        return np.asarray((1 - nearest + BLANK_WEIGHT * (blank - nearest).clip(0)) / self.threshold)


def fit_novelty(
    features: np.ndarray,
    classes: Sequence[str],
    folds: np.ndarray,
    blanks: np.ndarray,
    rate: float,
    is_blank: np.ndarray,
) -> tuple[NoveltyTest, np.ndarray]:
    """With the held-out novelty of the images that are in one of the `folds`.

    One whose fold is -1 was learned by the model, so that it would look too familiar. `blanks` are
    the features of blank frames and of noise. An image that `is_blank` by its pixels is rejected
    anyway, and so counts towards the `rate`.
    """
    directions, names = _unit(features), np.array(classes)
    groups = _clusters(_unit(blanks), MAX_BLANK_PROTOTYPES)
    of_blanks = _unit(np.stack([rows.sum(0) for rows in groups]))

    def fitted(rows: np.ndarray) -> NoveltyTest:
        return NoveltyTest(_prototypes(directions[rows], names[rows]), of_blanks)

    held_out = np.zeros(len(features))
    for fold in np.unique(folds[folds >= 0]):
        held_out[folds == fold] = fitted(folds != fold)(features[folds == fold])
    scores, is_blank = held_out[folds >= 0], is_blank[folds >= 0]
    others, rank = np.sort(scores[~is_blank]), math.ceil((len(scores) + 1) * (1 - rate))
    threshold = float(others[:rank].max(initial=LEAST_THRESHOLD))
    test = replace(fitted(np.ones(len(folds), bool)), threshold=threshold)
    return test, scores / threshold + BLANK_NOVELTY * is_blank


def _prototypes(directions: np.ndarray, names: np.ndarray) -> np.ndarray:
    """One whose images lie far apart is made longer, so that it accepts more."""
    share = max(IMAGES_PER_PROTOTYPE, len(directions) / MAX_PROTOTYPES)
    classes = (directions[names == name] for name in np.unique(names))
    groups = [each for rows in classes for each in _clusters(rows, int(len(rows) / share))]
    own = np.array([_tightness(rows) for rows in groups])
    usual = np.nanmean(own) if np.isfinite(own).any() else 1.0
    # Halfway, as a few images say little of how far apart a class lies.
    lengths = 2 * usual / (usual + np.nan_to_num(own, nan=usual))
    return np.asarray(_unit(np.stack([rows.sum(0) for rows in groups])) * lengths[:, None])


def _tightness(rows: np.ndarray) -> float:
    """The mean cosine of each image to the mean of the others."""
    cosines = (rows * _unit(rows.sum(0) - rows)).sum(1)
    return max(float(cosines.mean()), TINY) if len(rows) > 1 else math.nan


def _clusters(directions: np.ndarray, count: int) -> list[np.ndarray]:
    """By k-means. Empty ones are left out."""
    if count <= 1:
        return [directions]
    with warnings.catch_warnings(action="ignore"):
        _, nearest = kmeans2(directions, _far_apart(directions, count), minit="matrix")
    return [directions[nearest == each] for each in np.unique(nearest)]


def _far_apart(directions: np.ndarray, count: int) -> np.ndarray:
    """The seeding of k-means++ (Arthur and Vassilvitskii, 2007). SciPy's own takes seconds."""
    random, chosen = np.random.default_rng(0), list[np.ndarray]()
    gaps = np.full(len(directions), 2.0)
    for _ in range(count):
        chosen.append(directions[random.choice(len(gaps), p=gaps / gaps.sum())])
        gaps = np.minimum(gaps, (1 - directions @ chosen[-1]).clip(TINY))
    return np.stack(chosen)


def _unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.sqrt(np.square(rows).sum(1, keepdims=True) + TINY))
