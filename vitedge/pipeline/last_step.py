"""The last step of every run: what is derived from each exported file, and what it has seen."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from vitedge.data.folders import ImageFile, first_picture
from vitedge.data.history import marks_of
from vitedge.data.labels import ok_index
from vitedge.data.roles import Split, draw, group_numbers
from vitedge.data.validation import Need
from vitedge.export.artifact import Artifact, open_artifact
from vitedge.export.bundle_files import amend_manifest
from vitedge.measure.scoring import answers_of
from vitedge.measure.thresholds import defects_needed, forcing_defects, pick_threshold
from vitedge.measure.variants import Entry
from vitedge.models.card import Card
from vitedge.outputs.class_metrics import effective_images
from vitedge.outputs.figures import Answers
from vitedge.outputs.multi_label import best_thresholds
from vitedge.pipeline.unknown_images import BLANK_SHARE, FamiliarImages
from vitedge.runtime.blank import BlankTest, measure
from vitedge.runtime.gate import MAX_FALSE_REJECTS, Gate
from vitedge.runtime.inputs.prefetch import prefetch
from vitedge.runtime.output_kinds import MULTI_LABEL
from vitedge.support.constraints import NO_CLASS, Constraints
from vitedge.support.errors import InputError
from vitedge.support.progress import log
from vitedge.targets.harness import Harness

# Each model answers so many validation images, or enough for so many errors at a limit.
USUAL_IMAGES, ERRORS_AT_A_LIMIT = 1000, 10
BLANK_TEST_IMAGES, SIZED_IMAGES = 300, 20
NAMED_DEFECTS = 3


def validation_need(card: Card, constraints: Constraints) -> Need | None:
    """What the last step cannot do without."""
    if constraints.ok_class is not None:
        index = _ok_index(card, constraints.ok_class)

        def has_both(images: Sequence[ImageFile]) -> bool:
            return {each == index for each in card.truth(images)} == {True, False}

        return Need("A pass/reject threshold", "good parts and defects", has_both)
    if card.thresholds:
        return Need("A threshold for each label")
    if constraints.reject_unknown and not card.history.is_whole:
        return Need("A test for unknown images", "images")
    return None


@dataclass(frozen=True)
class Finished:
    """`answers` are those on the validation images, if a threshold needed them.

    The `forcing` defects among those make it reject too many good parts.
    """

    entry: Entry
    answers: Answers | None = None
    forcing: Sequence[ImageFile] = ()

    def name_forcing_defects(self) -> None:
        if self.forcing:
            log.warning(
                "%s rates %d validation defects as high as good parts that must pass, which forces "
                "its threshold up. Check whether they are misfiled, above all %s.",
                self.entry.name,
                len(self.forcing),
                ", ".join(str(image.path) for image in self.forcing[:NAMED_DEFECTS]),
            )


@dataclass(frozen=True)
class LastStep:
    """`card` is that of the model which the run starts from. No image of `split` here scores."""

    card: Card
    split: Split
    constraints: Constraints
    harness: Harness

    @cached_property
    def images(self) -> list[ImageFile]:
        """The validation images that each model answers. Rare defects are all kept."""
        images, limits = draw(self.split.validation, None), self.constraints
        if not (limits.max_escape and limits.max_false_rejects):
            return images[:USUAL_IMAGES]
        is_good = self._is_good(self.card, images)
        return [
            images[at]
            for side, rate in ((is_good, limits.max_false_rejects), (~is_good, limits.max_escape))
            for at in np.flatnonzero(side)[: max(USUAL_IMAGES, math.ceil(ERRORS_AT_A_LIMIT / rate))]
        ]

    @cached_property
    def familiar(self) -> FamiliarImages | None:
        if not (rate := self.constraints.reject_unknown):
            return None
        # Images with no labels may hold classes that the model lacks.
        pool = [*(self.split.labelled or self.split.fit), *self.split.validation]
        unseen = None if self.card.history.is_whole else self.split.validation
        return FamiliarImages(pool, rate, self.harness.target, unseen)

    def check(self) -> None:
        """Before any work."""
        if self.familiar:
            self.familiar.check(self.card)
        if rate := self.constraints.max_escape:
            is_defect = ~self._is_good(self.card, self.images)
            defects = effective_images(group_numbers(tuple(self.images)), is_defect)
            if defects < (needed := defects_needed(rate)):
                log.warning(
                    "The threshold rests on %.0f independent defects, and it takes %d to set one "
                    "that is sure to hold an escape rate of %g. Add more to the training images.",
                    *(defects, needed, rate),
                )

    def is_new_to(self, card: Card) -> bool:
        """Whether the validation images are known to be."""
        is_scoring_side = not self.card.history.is_whole and self.split.validation_is_borrowed
        is_known = card.history.is_whole or is_scoring_side
        return is_known and not card.history.learned_among(self.images)

    def finish(self, entry: Entry) -> Finished:
        """Any model that is scored may be the one to ship, so each gets all of it."""
        if entry.is_finished or not entry.scored:
            return Finished(entry)
        artifact, facts = entry.artifact, dict[str, Any](gate=None, thresholds=None)
        if self.familiar:
            artifact = self.familiar.add_test(entry.name, artifact)
        found, can_derive = Finished(entry), bool(self.images) and self.is_new_to(artifact.manifest)
        if self.constraints.ok_class is not None and can_derive:
            gate, found = self._gate(entry, artifact)
            facts["gate"] = asdict(gate)
        elif self.constraints.ok_class is not None:
            entry = replace(entry, note="It may have learned these images, so it has no threshold.")
        elif artifact.manifest.output_kind == MULTI_LABEL and can_derive:
            found = Finished(entry, answers := self._answers(entry.name, artifact))
            truth = np.array(artifact.manifest.truth(self.images))
            facts["thresholds"] = best_thresholds(answers.outputs, truth)
        amend_manifest(artifact.folder, facts | self._history(artifact.manifest))
        return replace(found, entry=replace(entry, artifact=open_artifact(artifact.folder)))

    def _gate(self, entry: Entry, artifact: Artifact) -> tuple[Gate, Finished]:
        card, limits = artifact.manifest, self.constraints
        assert limits.ok_class is not None and limits.max_escape and limits.max_false_rejects
        index, is_good = _ok_index(card, limits.ok_class), self._is_good(card, self.images)
        blank = self._blank_test(artifact)
        gate = Gate(
            card.labels[index], index, limits.max_escape, 0, limits.max_false_rejects, blank
        )
        answers = self._answers(entry.name, artifact.altered(gate=gate))
        judged = answers.odds, answers.may_pass, is_good, limits
        threshold = pick_threshold(*judged, group_numbers(tuple(self.images)))
        answers = replace(answers, passed=answers.may_pass & (answers.odds > threshold))
        # Where the labels alone reject too many, no defect is to blame.
        rejects = [1 - each[is_good].mean() for each in (answers.may_pass, answers.passed)]
        is_forced = rejects[0] <= limits.max_false_rejects < rejects[1]
        forcing = [self.images[at] for at in forcing_defects(*judged)] if is_forced else []
        return replace(gate, threshold=threshold), Finished(entry, answers, forcing)

    def _blank_test(self, artifact: Artifact) -> BlankTest:
        """It reads only pixels, so the images that were learned serve too."""
        assert self.constraints.max_false_rejects
        framing = (artifact.quick or artifact).manifest.preprocessing
        pool = draw([*self.split.labelled, *self.split.validation], None)
        goods = [pool[at].path for at in np.flatnonzero(self._is_good(self.card, pool))]
        loaded = prefetch(framing.load, goods[:BLANK_TEST_IMAGES])
        measures = np.array([measure(pixels, framing) for pixels in loaded])
        strays = BLANK_SHARE * min(self.constraints.max_false_rejects, MAX_FALSE_REJECTS)
        return BlankTest.sparing(measures, strays)

    def _answers(self, name: str, artifact: Artifact) -> Answers:
        self.harness.prepare(name, artifact)
        return answers_of(name, artifact, self.images, self.harness, "Validating")

    def _history(self, card: Card) -> dict[str, Any]:
        split, fitted = self.split, set(card.fitted_on)
        used = [each for each in (*split.fit, *split.labelled) if each.digest in fitted]
        used = list(dict.fromkeys([*used, *split.validation]))
        fitted |= {name for image in used for name in (image.digest, image.clip) if name}
        marks = card.marks | marks_of(used)
        facts = {"fitted_on": sorted(fitted), "marks": marks, "group_by": split.group_by}
        return facts | {"image_size": self._image_size}

    @cached_property
    def _image_size(self) -> tuple[int, int] | None:
        some = draw(self.split.labelled or self.split.fit, SIZED_IMAGES)
        sizes = {first_picture(image).size for image in some}
        return sizes.pop() if len(sizes) == 1 else None

    def _is_good(self, card: Card, images: Sequence[ImageFile]) -> np.ndarray:
        assert self.constraints.ok_class is not None
        return np.asarray(np.equal(card.truth(images), _ok_index(card, self.constraints.ok_class)))


def _ok_index(card: Card, ok_class: str) -> int:
    try:
        card.require_one_class("--ok-class")
        return ok_index(ok_class, card.labels, card.synsets)
    except InputError as error:
        if not card.gate:
            raise
        raise InputError(
            f"{error} The model came with a pass/reject threshold for '{card.gate.ok_class}', "
            f"which --ok-class {NO_CLASS} takes away."
        ) from error
