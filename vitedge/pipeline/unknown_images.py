"""`--reject-unknown`: giving a finished bundle its test, from the features of the file itself."""

import math
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from vitedge.calibrate.novelty import FOLDS, IMAGES_PER_PROTOTYPE, NoveltyTest, fit_novelty
from vitedge.calibrate.variogram import Variogram
from vitedge.data.blanks import blank_frames
from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw, inseparable
from vitedge.export.artifact import Artifact, Manifest, open_artifact
from vitedge.export.bundle_files import amend_manifest
from vitedge.export.novelty import add_features_output, add_novelty_output
from vitedge.export.self_test import write_novelties
from vitedge.outputs.class_metrics import rate_bound
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.deployable import Deployment
from vitedge.runtime.inference.drift import MEASURES, Familiar, appearance
from vitedge.runtime.inference.self_test import NOVELTIES
from vitedge.runtime.inference.stages import MAX_KNOWN_NOVELTY
from vitedge.runtime.inputs.prefetch import prefetch
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.manifest import MODEL_FILE, QUICK_FOLDER, SELF_TEST_FOLDER
from vitedge.support.errors import InputError
from vitedge.support.files import discard, staged
from vitedge.support.progress import log, track
from vitedge.targets import Target
from vitedge.targets.target import TORCH_ENGINES

USUAL_IMAGES, MAX_IMAGES = 1000, 5000
# So many images should lie above the threshold.
IN_TAIL = 10
# Of the rate, so much may go to images that look blank.
BLANK_SHARE = 0.25
KNOWN_BLANKS = "known_blank_frames"
QUANTILES = (np.arange(200) + 0.5) / 200


@dataclass(frozen=True)
class FamiliarImages:
    """None of the `pool` scores. The share `rate` of images like those is to be rejected."""

    pool: Sequence[ImageFile]
    rate: float
    target: Target

    def __post_init__(self) -> None:
        if self.target.engine in TORCH_ENGINES:
            raise InputError(
                f"The test for unknown images is in the ONNX file, which {self.target.name} does "
                "not run. Use --target tensorrt or onnxruntime-cuda, or give --reject-unknown 0."
            )

    def drawn(self, trained_on: Sequence[str]) -> list[ImageFile]:
        """Those that the model has not learned come first, as only they set the threshold."""
        classes, learned = len({image.class_name for image in self.pool}), set(trained_on)
        wanted = max(USUAL_IMAGES, IMAGES_PER_PROTOTYPE * classes, math.ceil(IN_TAIL / self.rate))
        ordered = sorted(draw(self.pool, None), key=lambda image: image.digest in learned)
        return ordered[: min(wanted, MAX_IMAGES)]

    def check(self, trained_on: Sequence[str]) -> list[str]:
        """Refuse images that could set no threshold. Give any warning."""
        return self._of_few(int((_folds(self.drawn(trained_on), trained_on) >= 0).sum()))

    def add_test(self, name: str, artifact: Artifact) -> tuple[Artifact, list[str]]:
        """The bundle with its test, and any warnings. An interrupted run may have added it."""
        if not artifact.manifest.familiar:
            log.info("Fitting the test for unknown images of %s.", name)
            with staged(artifact.folder) as folder:
                shutil.copytree(artifact.folder, folder)
                if artifact.quick:
                    self._amend(folder / QUICK_FOLDER, artifact.quick.manifest)
                self._amend(folder, artifact.manifest)
                discard(artifact.folder)
        amended = open_artifact(artifact.folder)
        stages = [each.manifest for each in (amended.quick, amended) if each]
        warnings = self._of_few(min(each.familiar.images for each in stages if each.familiar))
        if known := max(each.checks[KNOWN_BLANKS] or 0 for each in stages):
            warnings.append(
                f"{name} takes {known} of our blank or noisy test frames for familiar, as some of "
                "the familiar images look like them. It may not notice a covered lens."
            )
        return amended, warnings

    def _of_few(self, count: int) -> list[str]:
        if count >= (needed := math.ceil(1 / self.rate) - 1):
            return []
        return [
            f"A test for unknown images rests on {count} images that trained no more than a head, "
            f"and it takes {needed} to hold a rate of {self.rate:g}. It may reject up to "
            f"{rate_bound(0, count):.0%} of familiar images. Add more."
        ]

    def _amend(self, folder: Path, manifest: Manifest) -> None:
        images, framing = self.drawn(manifest.trained_on), manifest.preprocessing
        folds, variogram = _folds(images, manifest.trained_on), Variogram.of(framing)
        measure = partial(_measured, _features_session(folder, manifest), framing, variogram)
        loaded = prefetch(framing.load, (image.path for image in images))
        features, ratios, *appearances = measure(track(loaded, "Reading features", len(images)))
        blanks, blank_ratios, *_ = measure(map(framing.apply, blank_frames(framing)))
        variogram = variogram.sparing(ratios, self.rate * BLANK_SHARE)
        # Sets of labels would make nearly every image a class of its own.
        classes = [image.class_name if image.labels is None else "" for image in images]
        is_blank = ratios < variogram.limit
        test, novelties = fit_novelty(features, classes, folds, blanks, self.rate, is_blank)
        quantiles = {
            name: np.quantile(values, QUANTILES).tolist()
            for name, values in zip(MEASURES, (novelties, *appearances), strict=True)
        }
        deployment = _write_test(folder, manifest.deployment, test, variogram)
        engine = CpuSession.of(folder / MODEL_FILE, deployment)
        write_novelties(folder / SELF_TEST_FOLDER, framing, engine)
        # A file from another tool has had no checks, and gets none now.
        checks = manifest.checks and self.target.check_graph(folder / MODEL_FILE)
        is_known = (test(blanks) <= MAX_KNOWN_NOVELTY) & (blank_ratios >= variogram.limit)
        facts = {
            "familiar": asdict(Familiar(self.rate, len(novelties), quantiles)),
            "deployment": deployment.record(),
            "checks": {**manifest.checks, **checks, KNOWN_BLANKS: int(is_known.sum())},
            "fitted_on": sorted({*manifest.fitted_on, *(image.digest for image in images)}),
        }
        amend_manifest(folder, facts, f"{SELF_TEST_FOLDER}/{NOVELTIES}")


def _folds(images: Sequence[ImageFile], trained_on: Sequence[str]) -> np.ndarray:
    """Copies of a picture, and photos of one part, share a fold. A learned image has -1."""
    learned = set(trained_on)
    sets = [some for some in inseparable(images) if any(x.digest not in learned for x in some)]
    if len(sets) < 2:
        raise InputError(
            "--reject-unknown needs images of several parts or scenes that neither score nor "
            "trained the model. Add some to train/, or to --calibration."
        )
    folds = {image: at % FOLDS for at, some in enumerate(sets) for image in some}
    return np.array([-1 if image.digest in learned else folds[image] for image in images])


def _features_session(folder: Path, manifest: Manifest) -> CpuSession:
    model = onnx.load(folder / MODEL_FILE, load_external_data=False)
    add_features_output(model)
    # It lies beside the model, where any external weights are.
    (file := folder / "features.onnx").write_bytes(model.SerializeToString())
    session = CpuSession.of(file, manifest.deployment)
    file.unlink()
    return session


def _measured(
    session: CpuSession, framing: Preprocessing, variogram: Variogram, inputs: Iterable[np.ndarray]
) -> list[np.ndarray]:
    """Their features, their variograms' ratios, and each measure of their appearance."""
    rows = [
        (session.outputs(pixels[None])[1][0], variogram.ratio(pixels), *appearance(pixels, framing))
        for pixels in inputs
    ]
    return [np.array(column) for column in zip(*rows, strict=True)]


def _write_test(
    folder: Path, deployment: Deployment, test: NoveltyTest, variogram: Variogram
) -> Deployment:
    model = onnx.load(folder / MODEL_FILE, load_external_data=False)
    pinned = add_novelty_output(model, test, variogram, deployment.float_precision)
    (folder / MODEL_FILE).write_bytes(model.SerializeToString())
    if not deployment.weakly_typed or deployment.float_precision == "fp32":
        return deployment
    return replace(deployment, float32_layers=[*deployment.float32_layers, *pinned])
