"""`--reject-unknown`: giving a finished bundle its test, from the features of the file itself."""

import math
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw, inseparable
from vitedge.data.synthetic import blank_frames
from vitedge.deploy.artifact import Artifact, Manifest, open_artifact
from vitedge.deploy.bundle import amend_manifest, write_novelties
from vitedge.deploy.novelty import (
    FOLDS,
    IMAGES_PER_PROTOTYPE,
    NoveltyTest,
    add_features_output,
    add_novelty_output,
    fit_novelty,
)
from vitedge.deploy.targets import Target
from vitedge.models.card import Card
from vitedge.models.graphs.files import read_graph, save_graph
from vitedge.runtime import blank
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.decoding import MAX_KNOWN_NOVELTY
from vitedge.runtime.deployable import Deployment
from vitedge.runtime.drift import MEASURES, Familiar, appearance
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.machine import prefetch
from vitedge.runtime.manifest import NOVELTY_NAME, SELF_TEST_FOLDER
from vitedge.support.files import discard, staged
from vitedge.support.messages import InputError, log, track
from vitedge.tasks.class_figures import rate_bound

USUAL_IMAGES, MAX_IMAGES = 1000, 5000
# So many images should lie above the threshold.
IN_TAIL = 10
# Of the rate, so much may go to images that look blank.
BLANK_SHARE = 0.25
KNOWN_BLANKS = "known_blank_frames"
QUANTILES = (np.arange(200) + 0.5) / 200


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
        wanted = max(USUAL_IMAGES, IMAGES_PER_PROTOTYPE * classes, math.ceil(IN_TAIL / self.rate))
        ordered = sorted(draw(self.pool, None), key=lambda image: image in learned)
        return ordered[: min(wanted, MAX_IMAGES)]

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
        features, textures, *appearances = measure(track(loaded, "Reading features", len(images)))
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
            "--reject-unknown needs images of several parts or scenes that neither score nor "
            "trained the model. Add some to train/, or to --calibration."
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
