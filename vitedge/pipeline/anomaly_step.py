"""The last step of an anomaly model: a threshold from good parts that are not in its bank."""

import math
from dataclasses import asdict
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from scipy.special import betainc

from vitedge.data.defects import synthetic_size, with_defects
from vitedge.data.folders import ImageFile
from vitedge.deploy.artifact import Artifact
from vitedge.deploy.bank import remembered
from vitedge.measure.variants import Entry
from vitedge.models.card import Card
from vitedge.pipeline.last_step import QUANTILES, Finished, LastStep
from vitedge.runtime.decoding import Gate
from vitedge.runtime.drift import MEASURES, Familiar, appearance
from vitedge.runtime.machine import prefetch
from vitedge.support.messages import log
from vitedge.tasks.figures import Tallies

# The chance that the threshold holds its rate. With one half, every other run would miss it.
ASSURANCE = 0.8
PAINTED = 128
# An image is named if it is so many times as far above the median as the 90th percentile is.
SUSPECT = 3.0
# Up to this share of the highest scores sets no threshold, if those are so many times as far above
# the median as the next.
MAX_MISFILED, GAP = 0.04, 2.0
NAMED = 10


def goods_needed(rate: float) -> int:
    """The highest of so many scores rejects that share of new good parts, on average."""
    return max(math.ceil(1 / rate - 1e-9) - 1, 1)


def conformal_threshold(scores: np.ndarray, rate: float) -> float:
    """The kth highest of n good parts' scores rejects a share that is Beta(k, n + 1 - k)."""
    ranks = np.arange(1, len(scores) + 1)
    rank = max(int((betainc(ranks, len(scores) + 1 - ranks, rate) >= ASSURANCE).sum()), 1)
    return float(np.sort(scores)[-rank])


def without_misfiled(scores: np.ndarray) -> np.ndarray:
    """A tail that thins out evenly is of good parts, however long it is, and stays whole."""
    above = np.sort(scores)[::-1][: math.ceil(MAX_MISFILED * len(scores)) + 1] - np.median(scores)
    gaps = np.flatnonzero((above[:-1] > GAP * above[1:]) & (above[1:] > 0))
    return np.sort(scores)[: len(scores) - int(gaps.max(initial=-1)) - 1]


class AnomalyStep(LastStep):
    """Nothing learns a defect, so all that do not score are among the validation images."""

    @cached_property
    def images(self) -> list[ImageFile]:
        """With synthetic defects to choose a model by, if there are no real ones."""
        real = self._validating
        return real if any(self.card.truth(real)) else [*real, *self._painted]

    @cached_property
    def _goods(self) -> list[ImageFile]:
        return [*compress(self._validating, self._is_good(self.card, self._validating))]

    @cached_property
    def _painted(self) -> list[ImageFile]:
        return with_defects(self._goods, self.card.preprocessing, PAINTED)

    def is_new_to(self, card: Card) -> bool:
        """Each file's bank is made anew, of other images."""
        return True

    def _gate(self, entry: Entry, artifact: Artifact) -> tuple[dict[str, Any], Finished]:
        facts, found = super()._gate(entry, artifact)
        assert found.tallies and self.constraints.max_false_rejects
        gate, is_good = Gate.from_dict(facts["gate"]), self._is_good(self.card, self.images)
        scores = found.tallies["values"][is_good, 0]
        if entry.role == "reference":
            self._name_suspects(np.concatenate([scores, self._of_banked(entry.name, artifact)]))
        passed = self._of_painted(entry.name, artifact, gate, found.tallies)
        sizes = np.array([synthetic_size(image.class_name) for image in self._painted])
        facts["synthetic_recall"] = {
            size: 100 * float((~passed[sizes == size]).mean()) for size in np.unique(sizes).tolist()
        }
        facts["familiar"] = asdict(self._familiar(artifact, scores / -gate.threshold))
        return facts, found

    def _threshold(
        self, name: str, artifact: Artifact, tallies: Tallies, is_good: np.ndarray
    ) -> float:
        """The bank's own images score too low, so they may only raise it.

        They do where the validation images, by chance, lack the marks that some good parts have.
        """
        if self.constraints.max_escape:
            return super()._threshold(name, artifact, tallies, is_good)
        rate = self.constraints.max_false_rejects
        assert rate
        held = tallies["values"][is_good, 0]
        usual = without_misfiled(np.concatenate([held, self._of_banked(name, artifact)]))
        # A frame that looks blank is rejected whatever it scores.
        held = np.where(tallies["may_pass"][is_good], held, usual[-1])[held <= usual[-1]]
        threshold = max(conformal_threshold(each, rate) for each in (held, usual) if len(each))
        # Just above it, so that even parts which all score the same can pass.
        return -max(threshold * (1 + 1e-4), 1e-6)

    def _of_banked(self, name: str, artifact: Artifact) -> np.ndarray:
        without_gate = artifact.altered(gate=None)
        return self._tallies(name, without_gate, remembered(self.split.labelled))["values"][:, 0]

    def _of_painted(self, name: str, artifact: Artifact, gate: Gate, known: Tallies) -> np.ndarray:
        """Which of them pass."""
        if self.images[-1].painted_on:
            return known["passed"][-len(self._painted) :]
        return self._tallies(name, artifact.altered(gate=gate), self._painted)["passed"]

    def _name_suspects(self, scores: np.ndarray) -> None:
        """Of the validation images, and then of the bank's."""
        images = [*self._goods, *remembered(self.split.labelled)]
        middle, high = np.quantile(scores, [0.5, 0.9])
        is_odd = scores - middle > SUSPECT * (high - middle)
        if odd := [images[at] for at in np.argsort(-scores) if is_odd[at]]:
            log.warning(
                "%d of the good parts look like defects. Check whether they are misfiled, above "
                "all %s.",
                *(len(odd), ", ".join(str(image.path) for image in odd[:NAMED])),
            )

    def _familiar(self, artifact: Artifact, novelties: np.ndarray) -> Familiar:
        """For `drift`. Its novelty is the score in units of the threshold."""
        assert self.constraints.max_false_rejects
        framing = artifact.manifest.preprocessing
        loaded = prefetch(framing.load, (image.path for image in self._goods))
        looks = np.array([appearance(pixels, framing) for pixels in loaded])
        quantiles = {
            name: np.quantile(values, QUANTILES).tolist()
            for name, values in zip(MEASURES, (novelties, *looks.T), strict=True)
        }
        return Familiar(self.constraints.max_false_rejects, len(novelties), quantiles)
