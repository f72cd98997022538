"""The last step of every run: what is derived from each exported file, and what it has seen."""

import math
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from vitedge.data.checks import class_names, warn_of_classes
from vitedge.data.copies import marks_of
from vitedge.data.folders import ImageFile
from vitedge.data.labels import ok_index
from vitedge.data.roles import Need, Split, draw, group_numbers, inseparable, with_validation
from vitedge.data.synthetic import blank_frames
from vitedge.deploy.artifact import Artifact, Manifest, open_artifact
from vitedge.deploy.bundle import amend_manifest, write_novelties
from vitedge.deploy.harness import Harness
from vitedge.deploy.novelty import (
    FOLDS,
    IMAGES_PER_PROTOTYPE,
    NoveltyTest,
    add_features_output,
    add_novelty_output,
    fit_novelty,
)
from vitedge.deploy.targets import Target
from vitedge.measure.scoring import tallies_of
from vitedge.measure.variants import Entry
from vitedge.models.card import Card
from vitedge.models.graphs.files import read_graph, save_graph
from vitedge.models.model import Model
from vitedge.runtime import blank
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.blank import BlankTest, measure
from vitedge.runtime.decoding import MAX_FALSE_REJECTS, MAX_KNOWN_NOVELTY, Gate
from vitedge.runtime.deployable import Deployment
from vitedge.runtime.drift import MEASURES, Familiar, appearance
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.machine import prefetch
from vitedge.runtime.manifest import NOVELTY_NAME, SELF_TEST_FOLDER
from vitedge.support.constraints import NO_CLASS, Constraints
from vitedge.support.files import discard, staged
from vitedge.support.messages import InputError, log, track
from vitedge.tasks.figures import CONFIDENCE, Groups, Tallies, effective_images, rate_bound

USUAL_FAMILIAR, MAX_FAMILIAR = 1000, 5000
# So many images should lie above the threshold.
IN_TAIL = 10
# Of the rate, so much may go to images that look blank.
BLANK_SHARE = 0.25
KNOWN_BLANKS = "known_blank_frames"
QUANTILES = (np.arange(200) + 0.5) / 200
# Each model answers so many validation images, or enough for so many errors at a limit.
USUAL_IMAGES, ERRORS_AT_A_LIMIT = 1000, 10
BLANK_TEST_IMAGES, SIZED_IMAGES = 300, 20
NAMED_DEFECTS = 3


@dataclass(frozen=True)
class FamiliarImages:
    """None of the `pool` scores. The share `rate` of images like those is to be rejected.

    Where the model's own record cannot say, only those that are `unseen` are known to be new to it.
    """

    pool: Sequence[ImageFile]
    rate: float
    target: Target
    unseen: Sequence[ImageFile] | None = None

    def __post_init__(self) -> None:
        if self.target.engine.runs_checkpoint:
            raise InputError(
                f"The test for unknown images is in the ONNX file, which {self.target.name} does "
                "not run. Use --target tensorrt or onnxruntime-cuda, or give --reject-unknown 0."
            )

    def drawn(self, card: Card) -> list[ImageFile]:
        """Those that the model has not learned come first, as only they set the threshold."""
        classes, learned = len({image.class_name for image in self.pool}), self._learned(card)
        wanted = max(USUAL_FAMILIAR, IMAGES_PER_PROTOTYPE * classes, math.ceil(IN_TAIL / self.rate))
        ordered = sorted(draw(self.pool, None), key=lambda image: image in learned)
        return ordered[: min(wanted, MAX_FAMILIAR)]

    def check(self, card: Card) -> None:
        """Refuse images that could set no threshold."""
        self._warn_if_few(int((_folds(self.drawn(card), self._learned(card)) >= 0).sum()))

    def add_test(self, name: str, artifact: Artifact) -> Artifact:
        """An interrupted run may have added it."""
        if not artifact.manifest.familiar:
            log.info("Fitting the test for unknown images of %s.", name)
            with staged(artifact.folder) as folder:
                shutil.copytree(artifact.folder, folder)
                for part in artifact.parts:
                    self._amend(folder / part.folder.relative_to(artifact.folder), part.manifest)
                discard(artifact.folder)
        amended = open_artifact(artifact.folder)
        stages = [part.manifest for part in amended.parts]
        self._warn_if_few(min(each.familiar.images for each in stages if each.familiar))
        if known := max(each.checks[KNOWN_BLANKS] or 0 for each in stages):
            log.warning(
                "%s takes %d of our blank or noisy test frames for familiar, as some of the "
                "familiar images look like them. It may not notice a covered lens.",
                *(name, known),
            )
        return amended

    def _learned(self, card: Card) -> set[ImageFile]:
        """The test reads what goes into the head, so what only the head learned is still new."""
        found = replace(card.history, learned=card.trained_on).learned_among(self.pool)
        return found if self.unseen is None else found | set(self.pool).difference(self.unseen)

    def _warn_if_few(self, count: int) -> None:
        if count < (needed := math.ceil(1 / self.rate) - 1):
            log.warning(
                "A test for unknown images rests on %d images that trained no more than a head, "
                "and it takes %d to hold a rate of %g. It may reject up to %.0f%% of familiar "
                "images. Add more.",
                *(count, needed, self.rate, 100 * rate_bound(0, count)),
            )

    def _amend(self, folder: Path, manifest: Manifest) -> None:
        images, framing = self.drawn(manifest), manifest.preprocessing
        folds = _folds(images, self._learned(manifest))
        measure = partial(_measured, _features_session(folder, manifest), framing)
        loaded = prefetch(framing.load, (image.path for image in images))
        features, textures, *appearances = measure(
            track(loaded, "Reading features", "images", len(images))
        )
        blanks, blank_textures, *_ = measure(map(framing.apply, blank_frames(framing)))
        by_pixels = blank.BlankTest.sparing(textures, self.rate * BLANK_SHARE)
        # Sets of labels would make nearly every image a class of its own.
        classes = [image.class_name if image.labels is None else "" for image in images]
        is_blank = by_pixels.is_blank(textures)
        test, novelties = fit_novelty(features, classes, folds, blanks, self.rate, is_blank)
        quantiles = {
            name: np.quantile(values, QUANTILES).tolist()
            for name, values in zip(MEASURES, (novelties, *appearances), strict=True)
        }
        deployment = _write_test(folder, manifest, test, by_pixels)
        engine = CpuSession.of(folder / manifest.model_file, deployment)
        write_novelties(folder / SELF_TEST_FOLDER, framing, engine)
        # A file from another tool has had no checks, and gets none now.
        checks = manifest.checks and self.target.check_graph(folder / manifest.model_file)
        is_known = (test(blanks) <= MAX_KNOWN_NOVELTY) & ~by_pixels.is_blank(blank_textures)
        facts = {
            "familiar": asdict(Familiar(self.rate, len(novelties), quantiles)),
            "unknown_rate": self.rate,
            "outputs": [*manifest.outputs, NOVELTY_NAME],
            "deployment": asdict(deployment),
            "checks": {**manifest.checks, **checks, KNOWN_BLANKS: int(is_known.sum())},
            "fitted_on": sorted({*manifest.fitted_on, *(image.digest for image in images)}),
        }
        amend_manifest(folder, facts, files_changed=True)


def _folds(images: Sequence[ImageFile], learned: set[ImageFile]) -> np.ndarray:
    """Copies of a picture, and photos of one part, share a fold. A learned image has -1."""
    sets = [some for some in inseparable(images) if not learned.issuperset(some)]
    if len(sets) < 2:
        raise InputError(
            "--reject-unknown needs training images of several parts or scenes that the model has "
            "not learned. Add some to train/, or to --calibration."
        )
    folds = {image: at % FOLDS for at, some in enumerate(sets) for image in some}
    return np.array([-1 if image in learned else folds[image] for image in images])


def _features_session(folder: Path, manifest: Manifest) -> CpuSession:
    model = read_graph(folder / manifest.model_file)
    add_features_output(model)
    # It lies beside the model, where any external weights are.
    save_graph(model, file := folder / "features.onnx")
    session = CpuSession.of(file, manifest.deployment)
    file.unlink()
    return session


def _measured(
    session: CpuSession, framing: Preprocessing, inputs: Iterable[np.ndarray]
) -> list[np.ndarray]:
    """Their features, what tells a blank frame, and each measure of their appearance."""
    rows = [
        (
            session.outputs(pixels[None])[NOVELTY_NAME][0],
            blank.measure(pixels, framing),
            *appearance(pixels, framing),
        )
        for pixels in inputs
    ]
    return [np.array(column) for column in zip(*rows, strict=True)]


def _write_test(
    folder: Path, manifest: Manifest, test: NoveltyTest, by_pixels: blank.BlankTest
) -> Deployment:
    deployment, framing = manifest.deployment, manifest.preprocessing
    model = read_graph(folder / manifest.model_file)
    pinned = add_novelty_output(model, test, by_pixels, framing, deployment.float_precision)
    save_graph(model, folder / manifest.model_file)
    return deployment.keeping_in_float32(pinned)


def pick_threshold(
    goodness: np.ndarray,
    may_pass: np.ndarray,
    is_good: np.ndarray,
    limits: Constraints,
    groups: Groups = None,
) -> float:
    """The one that keeps both errors furthest within their limits. Escapes come first.

    It is no stricter than holds them with 95% confidence, and no laxer than is expected to hold
    them, by conformal prediction. It lies halfway between a good part and the next defect below.
    """
    assert limits.max_escape and limits.max_false_rejects
    defects, goods = goodness[~is_good], np.sort(goodness[is_good & may_pass])
    bars = np.sort(np.where(may_pass, goodness, -np.inf)[~is_good])[::-1]
    worth = [effective_images(groups, side) for side in (~is_good, is_good)]
    expected = (limits.max_escape * (worth[0] + 1) - 1) / worth[0] * len(defects)
    escapes = np.arange(max(math.floor(expected + 1e-9), 0) + 1)
    rejects = 1 - (len(goods) - np.searchsorted(goods, bars[escapes], "right")) / is_good.sum()
    of_escapes, of_rejects = (
        np.array([rate_bound(rate * count, count) for rate in rates]) / limit
        for rates, count, limit in (
            (escapes / len(defects), worth[0], limits.max_escape),
            (rejects, worth[1], limits.max_false_rejects),
        )
    )
    strictest = max(int((of_escapes <= 1).sum()) - 1, 0)
    bar = bars[strictest + np.maximum(of_escapes, of_rejects)[strictest:].argmin()]
    if not len(passing := goods[goods > bar]):
        return float(goodness.max()) + 1
    below = defects[defects < passing[0]]
    return float(passing[0] + (below.max() if len(below) else passing[0] - 2)) / 2


def forcing_defects(
    goodness: np.ndarray, may_pass: np.ndarray, is_good: np.ndarray, limits: Constraints
) -> np.ndarray:
    """Those that any threshold within `max_false_rejects` would pass, the best-looking first."""
    assert limits.max_false_rejects
    goods = np.sort(np.where(may_pass, goodness, -np.inf)[is_good])
    lowest_to_pass = goods[min(math.floor(limits.max_false_rejects * len(goods)), len(goods) - 1)]
    found = np.flatnonzero(~is_good & may_pass & (goodness >= lowest_to_pass))
    return found[np.argsort(-goodness[found])]


def most_to_validate(rate: float) -> int:
    return max(USUAL_IMAGES, math.ceil(ERRORS_AT_A_LIMIT / rate))


def defects_needed(max_escape: float) -> int:
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_escape))


@dataclass(frozen=True)
class Finished:
    """`tallies` are those on the validation images, if a threshold needed them.

    The `forcing` defects among those make it reject too many good parts.
    """

    entry: Entry
    tallies: Tallies | None = None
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
    """`card` is that of the model which the run starts from. No image of `split` here scores.

    As it reads the validation images, its class also says which those are.
    """

    card: Card
    split: Split
    constraints: Constraints
    harness: Harness

    @classmethod
    def constraints_of(cls, card: Card, given: Constraints) -> Constraints:
        if given.reject_unknown and card.task.is_dense:
            raise InputError("--reject-unknown is for a model that gives no map. Leave it out.")
        return given.inheriting(card.gate, card.unknown_rate)

    @classmethod
    def need(cls, card: Card, constraints: Constraints) -> Need | None:
        """What it cannot do without."""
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

    @classmethod
    def with_roles(
        cls, split: Split, card: Card, limits: Constraints, reads_labels: bool, other: Need | None
    ) -> Split:
        """An `other` need may stand in for its own."""
        need = cls.need(card, limits) or other
        if split.labelled and reads_labels and card.labels:
            class_names(split)
            warn_of_classes(split)
        return with_validation(split, card.history, need, reads_labels or not card.synsets)

    @classmethod
    def screened(cls, split: Split, model: Model, limits: Constraints) -> Split:
        """Once all is checked: without any images that would mislead it."""
        return split

    @cached_property
    def images(self) -> list[ImageFile]:
        """Those that each model answers."""
        return self._validating

    @cached_property
    def _validating(self) -> list[ImageFile]:
        """Of the validation images. Rare defects are all kept."""
        images, limits = draw(self.split.validation, None), self.constraints
        if not limits.max_false_rejects:
            return images[:USUAL_IMAGES]
        is_good, escapes = self._is_good(self.card, images), limits.max_escape or 1
        return [
            images[at]
            for side, rate in ((is_good, limits.max_false_rejects), (~is_good, escapes))
            for at in np.flatnonzero(side)[: most_to_validate(rate)]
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
            of_gate, found = self._gate(entry, artifact)
            facts |= of_gate
        elif self.constraints.ok_class is not None:
            entry = replace(entry, note="It may have learned these images, so it has no threshold.")
        elif "thresholds" in (task := artifact.manifest.task).supports and can_derive:
            found = Finished(entry, tallies := self._tallies(entry.name, artifact, self.images))
            truth = np.array(artifact.manifest.truth(self.images))
            facts["thresholds"] = task.best_thresholds(tallies, truth)
        amend_manifest(artifact.folder, facts | self._history(artifact.manifest))
        return replace(found, entry=replace(entry, artifact=open_artifact(artifact.folder)))

    def _gate(self, entry: Entry, artifact: Artifact) -> tuple[dict[str, Any], Finished]:
        """With what the manifest is to say."""
        card, limits = artifact.manifest, self.constraints
        assert limits.ok_class is not None and limits.max_false_rejects
        index, is_good = _ok_index(card, limits.ok_class), self._is_good(card, self.images)
        blank = self._blank_test(artifact)
        gate = Gate(
            card.labels[index], index, limits.max_escape, 0, limits.max_false_rejects, blank
        )
        tallies = self._tallies(entry.name, artifact.altered(gate=gate), self.images)
        threshold = self._threshold(tallies, is_good)
        tallies["passed"] = tallies["may_pass"] & (tallies["goodness"] > threshold)
        # Where the labels alone reject too many, no defect is to blame.
        rejects = [1 - each[is_good].mean() for each in (tallies["may_pass"], tallies["passed"])]
        is_forced = limits.max_escape and rejects[0] <= limits.max_false_rejects < rejects[1]
        judged = tallies["goodness"], tallies["may_pass"], is_good, limits
        forcing = [self.images[at] for at in forcing_defects(*judged)] if is_forced else []
        facts = {"gate": asdict(replace(gate, threshold=threshold))}
        return facts, Finished(entry, tallies, forcing)

    def _threshold(self, tallies: Tallies, is_good: np.ndarray) -> float:
        judged = tallies["goodness"], tallies["may_pass"], is_good, self.constraints
        return pick_threshold(*judged, group_numbers(tuple(self.images)))

    def _blank_test(self, artifact: Artifact) -> BlankTest:
        """It reads only pixels, so the images that were learned serve too."""
        assert self.constraints.max_false_rejects
        framing = artifact.parts[0].manifest.preprocessing
        pool = draw([*self.split.labelled, *self.split.validation], None)
        goods = [pool[at].path for at in np.flatnonzero(self._is_good(self.card, pool))]
        loaded = prefetch(framing.load, goods[:BLANK_TEST_IMAGES])
        measures = np.array([measure(pixels, framing) for pixels in loaded])
        strays = BLANK_SHARE * min(self.constraints.max_false_rejects, MAX_FALSE_REJECTS)
        return BlankTest.sparing(measures, strays)

    def _tallies(self, name: str, artifact: Artifact, images: Sequence[ImageFile]) -> Tallies:
        self.harness.prepare(name, artifact)
        return tallies_of(name, artifact, images, self.harness, "Validating")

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
        sizes = {image.size for image in some}
        return sizes.pop() if len(sizes) == 1 else None

    def _is_good(self, card: Card, images: Sequence[ImageFile]) -> np.ndarray:
        assert self.constraints.ok_class is not None
        return np.asarray(np.equal(card.truth(images), _ok_index(card, self.constraints.ok_class)))


def _ok_index(card: Card, ok_class: str) -> int:
    try:
        card.require("gate", "--ok-class")
        return ok_index(ok_class, card.labels, card.synsets)
    except InputError as error:
        if not card.gate:
            raise
        raise InputError(
            f"{error} The model came with a pass/reject threshold for '{card.gate.ok_class}', "
            f"which --ok-class {NO_CLASS} takes away."
        ) from error
