"""The last step of an anomaly model: a threshold from good parts that are not in its bank.

Defects that were filed as good would blind the bank and raise the threshold. So all good parts are
first scored by a bank that lacks them, and those that stand out are left out of both.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from scipy.special import betainc

from vitedge.data.defects import synthetic_size, with_defects
from vitedge.data.folders import ImageFile
from vitedge.data.roles import THRESHOLD_SHARE, Need, Split, draw, hold_out_alike, never_seen
from vitedge.deploy.artifact import Artifact
from vitedge.deploy.bank import IN_A_TRIAL_BANK, MAX_INPUTS, Bank
from vitedge.measure.variants import Entry
from vitedge.models.card import Card
from vitedge.models.model import Model, weights_sha256
from vitedge.pipeline.last_step import QUANTILES, Finished, LastStep, most_to_validate
from vitedge.runtime.decoding import Gate
from vitedge.runtime.drift import MEASURES, Familiar, appearance
from vitedge.runtime.machine import prefetch
from vitedge.support.cache import Cache
from vitedge.support.constraints import Constraints
from vitedge.support.messages import InputError, log
from vitedge.tasks.figures import Tallies
from vitedge.training.features import running

# The chance that the threshold holds its rate. With one half, every other run would miss it.
ASSURANCE = 0.8
PAINTED, MIN_BANKED = 128, 5
# A misfiled image is so many times as far above the median as the upper quartile is. Or it lies
# beyond a leap in the scores, by this factor.
MISFILED, LEAP = 5.0, 2.5
# Those may be good after all, and will be rejected. So they use up to this share of the rate.
FOR_SUSPECTS = 0.5


def goods_needed(rate: float) -> int:
    """The highest of so many scores rejects that share of new good parts, on average."""
    return max(math.ceil(1 / rate - 1e-9) - 1, 1)


def conformal_threshold(scores: np.ndarray, rate: float) -> float:
    """A tolerance limit (Wilks, 1941): the kth highest of n scores rejects Beta(k, n + 1 - k)."""
    ranks = np.arange(1, len(scores) + 1)
    rank = max(int((betainc(ranks, len(scores) + 1 - ranks, rate) >= ASSURANCE).sum()), 1)
    return float(np.sort(scores)[-rank])


def are_misfiled(scores: np.ndarray) -> np.ndarray:
    """By quartiles, which hold while few are, and by logarithms, as good parts have a long tail."""
    middle, upper = np.quantile(logs := np.log(scores.clip(1e-6)), [0.5, 0.75])
    tail = np.sort(logs[logs >= upper])
    before_leaps = tail[:-1][np.diff(tail) > math.log(LEAP)]
    return np.asarray(logs > min([middle + MISFILED * (upper - middle) + 1e-3, *before_leaps]))


def held_out_scores(model: Model, goods: Sequence[ImageFile]) -> dict[ImageFile, float]:
    """Each half is scored by a bank of the other."""
    halves, framing = hold_out_alike(goods, len(goods) // 2), model.card.preprocessing
    weights = model.network.structure.model_dump(), weights_sha256(model.network)
    cache = Cache("scores", weights, framing, [[x.digest for x in half] for half in halves])
    if not (scores := json.loads(cache.get("scores") or "[]")):
        log.info("Looking for defects among the %d good parts.", len(goods))
        with running(model, model.network, is_exact=model.scheme is not None) as run:
            for own, other in (halves, halves[::-1]):
                bank = Bank.fitted(run, draw(other, IN_A_TRIAL_BANK), framing)
                scores += bank.scores_of(run, own, framing).tolist()
        cache.put("scores", json.dumps(scores).encode())
    return dict(zip([*halves[0], *halves[1]], scores, strict=True))


def no_good_parts() -> InputError:
    return InputError(
        "An anomaly model needs good parts to train on. Put them in train/good/ of --data, "
        "or drop --calibration, so that --data is split."
    )


def _goods_and_defects(images: Sequence[ImageFile], card: Card) -> list[list[ImageFile]]:
    truth = card.truth(images)
    return [[*compress(images, (each == side for each in truth))] for side in (0, 1)]


def _to_hold_out(goods: int, rate: float) -> int:
    return max(goods_needed(rate), min(round(THRESHOLD_SHARE * goods), most_to_validate(rate)))


def _banked_and_held(
    goods: Sequence[ImageFile], rate: float, scores: Mapping[ImageFile, float] | None = None
) -> tuple[list[ImageFile], list[ImageFile]]:
    wanted = max(_to_hold_out(len(goods), rate), len(goods) - MAX_INPUTS)
    (banked, held), needed = hold_out_alike(goods, wanted, scores), goods_needed(rate)
    if len(held) < needed or len(banked) < MIN_BANKED:
        raise InputError(
            f"It takes {needed} good parts to set a false-reject rate of {rate:g}, and "
            f"{MIN_BANKED} others to compare with. Only {len(goods)} can be used. Add at least "
            f"{max(needed + MIN_BANKED - len(goods), MIN_BANKED - len(banked), 1)} different "
            "ones to the training images, or raise --max-false-rejects."
        )
    return banked, held


class AnomalyStep(LastStep):
    """Nothing learns a defect, so all that do not score are among the validation images."""

    @classmethod
    def constraints_of(cls, card: Card, given: Constraints) -> Constraints:
        return given.of_a_detector(card.labels[0], card.gate)

    @classmethod
    def need(cls, card: Card, constraints: Constraints) -> Need:
        return Need("A bank of good parts", "good parts")

    @classmethod
    def with_roles(
        cls, split: Split, card: Card, limits: Constraints, reads_labels: bool, other: Need | None
    ) -> Split:
        """The good parts are divided only once they are `screened`."""
        assert limits.max_false_rejects
        goods, defects = _goods_and_defects(split.labelled, card)
        if not goods:
            raise no_good_parts()
        if limits.max_escape and not defects:
            raise InputError(
                "--max-escape needs labelled defects among the training images, and those "
                "are all good. Add a folder of defects beside them, or leave it out."
            )
        goods = draw(goods, MAX_INPUTS + _to_hold_out(len(goods), limits.max_false_rejects))
        _banked_and_held(goods, limits.max_false_rejects)  # refuses too few
        score = never_seen(split.score, [card.history])
        return replace(split, labelled=goods, validation=defects, score=score)

    @classmethod
    def screened(cls, split: Split, model: Model, limits: Constraints) -> Split:
        """Those for the threshold have their share of the odd parts, as of the ordinary ones."""
        assert limits.max_false_rejects
        scores = held_out_scores(model, split.labelled)
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        count = int(are_misfiled(np.array([*scores.values()])).sum())
        if misfiled := ranked[:count]:
            log.warning(
                "%d of the good parts look like defects, and are left out. Check whether they are "
                "misfiled: %s. If they are good, parts like them will be rejected.",
                *(count, ", ".join(str(image.path) for image in misfiled)),
            )
        banked, held = _banked_and_held(ranked[count:], limits.max_false_rejects, scores)
        barred = {image.digest for image in (*misfiled, *held, *split.validation)}
        said = f" {len(held)} good parts are kept out of the bank, to set the threshold."
        return replace(
            split,
            fit=[image for image in split.fit if image.digest not in barred] or banked,
            labelled=draw(banked, None),
            validation=[*draw(held, None), *split.validation],
            misfiled_share=count / len(scores),
            description=split.description + said,
        )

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
        passed = self._of_painted(entry.name, artifact, gate, found.tallies)
        sizes = np.array([synthetic_size(image.class_name) for image in self._painted])
        facts["synthetic_recall"] = {
            size: 100 * float((~passed[sizes == size]).mean()) for size in np.unique(sizes).tolist()
        }
        facts["familiar"] = asdict(self._familiar(artifact, scores / -gate.threshold))
        return facts, found

    def _threshold(self, tallies: Tallies, is_good: np.ndarray) -> float:
        if self.constraints.max_escape:
            return super()._threshold(tallies, is_good)
        rate, scores = self.constraints.max_false_rejects, tallies["values"][is_good, 0]
        assert rate
        rate -= min(self.split.misfiled_share, FOR_SUSPECTS * rate)
        # A frame that looks blank is rejected whatever it scores.
        scores = np.where(tallies["may_pass"][is_good], scores, scores.max())
        threshold = conformal_threshold(scores, rate)
        # Just above it, so that even parts which all score the same can pass.
        return -max(threshold * (1 + 1e-4), 1e-6)

    def _of_painted(self, name: str, artifact: Artifact, gate: Gate, known: Tallies) -> np.ndarray:
        """Which of them pass."""
        if self.images[-1].painted_on:
            return known["passed"][-len(self._painted) :]
        return self._tallies(name, artifact.altered(gate=gate), self._painted)["passed"]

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
