"""Timing a cascade, whose time depends on how many images it passes on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, cycle
from typing import Self

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Artifact
from vitedge.measure.results import CascadeFigures
from vitedge.outputs.figures import Answers
from vitedge.targets.harness import Harness

# Of each kind. They are held in memory, ready for both stages.
MAX_IMAGES = 50


@dataclass(frozen=True)
class Traffic:
    """The `share` of images that is passed on, and some of each kind. Without any, noise runs."""

    share: float
    sure: Sequence[ImageFile] = ()
    unsure: Sequence[ImageFile] = ()

    @classmethod
    def of(cls, images: Sequence[ImageFile], answers: Answers) -> Self:
        marks = ~answers.passed_on, answers.passed_on
        sure, unsure = (list(compress(images, each))[:MAX_IMAGES] for each in marks)
        return cls(float(answers.passed_on.mean()), sure, unsure)

    def marks(self, runs: int) -> np.ndarray:
        """Which runs are passed on: evenly spread, and as near to the share as can be."""
        return np.diff(np.floor(self.share * np.arange(runs + 1) + 0.5)) > 0

    def timed_on(self, runs: int, harness: Harness) -> list[tuple[str | None, bool]]:
        files = [cycle(harness.place_images(some) or [None]) for some in (self.sure, self.unsure)]
        return [(next(files[mark]), mark) for mark in self.marks(runs).tolist()]

    def mean_ms(self, samples: np.ndarray, worst_ms: float) -> float:
        """Each kind of run is weighted by its true share, which few runs cannot match exactly."""
        marks = self.marks(len(samples))
        unsure = samples[marks].mean() if marks.any() else worst_ms
        sure = unsure if marks.all() else samples[~marks].mean()
        return float(self.share * unsure + (1 - self.share) * sure)

    def levelled(self, samples: np.ndarray, worst_ms: float) -> np.ndarray:
        """Each run as the mean, plus its distance from the mean of its own kind: only the noise."""
        noise, marks = samples.copy(), self.marks(len(samples))
        for kind in filter(np.any, (marks, ~marks)):
            noise[kind] -= samples[kind].mean()
        noise += self.mean_ms(samples, worst_ms)
        return noise


def cascade_figures(artifact: Artifact) -> CascadeFigures | None:
    """With nothing measured yet."""
    if not (artifact.quick and (cascade := artifact.manifest.cascade)):
        return None
    source = artifact.quick.manifest.source
    return CascadeFigures(
        quick_source=source.name, quick_licence=source.licence, threshold=cascade.threshold
    )
