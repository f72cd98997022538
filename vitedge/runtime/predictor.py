"""Predicting with a bundle: `Predictor`, and the command line of its `predict.py`."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
import threading
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Iterable, Iterator
from weakref import WeakSet

import numpy as np

from .backends import load_backend
from .backends.cuda import Cuda
from .composition import Composition, Prepared, answer_clip, check_sampling, compose
from .decoding import Outputs, Prediction
from .deployable import Deployable
from .drift import DRIFTED, Drift, Familiar, appearance, detect_drift, prepared_from
from .engines import ENGINES, ONNXRUNTIME, find_engine
from .errors import InputError, VitedgeError, escape_unencodable_output, log
from .inputs.files import expand_paths, is_clip
from .inputs.images import Frame, camera_frame
from .machine import is_jetson, prefetch
from .manifest import find_bundle, read_manifest
from .maps import MapFolder
from .self_test import Outcome, run_self_test

SLOW_TRTEXEC = (
    "This Python cannot import tensorrt, so trtexec starts for each image, which takes seconds. "
    "On a Jetson, the system's python3 can."
)
INTERRUPTED = 130


class Predictor:
    """A bundle, loaded once. It may be shared between threads, and with forked processes.

    `engine` is the bundle's own by default. `rebuild` makes a TensorRT engine afresh.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        *,
        engine: str | None = None,
        threads: int | None = None,
        rebuild: bool = False,
    ) -> None:
        folder = find_bundle(bundle) or Path(bundle)
        manifest = read_manifest(folder)
        self._model = Deployable.read(folder, manifest)
        self._familiar = manifest.get("familiar")
        self.labels: list[str] = manifest["labels"]
        self.engine = engine or _engine_for(self._model)
        self._threads = threads
        self._loaded_by_process = {os.getpid(): self._load(rebuild)}
        if not self._loaded.stays_loaded:
            log.warning(SLOW_TRTEXEC)
        self._lock = threading.Lock()
        _predictors.add(self)

    def predict(self, frame: Frame, *, order: str = "rgb", bits: int | None = None) -> Prediction:
        """Classify height x width (x channels) of uint8 or uint16, or a Pillow image.

        `order` is "bgr" for OpenCV. `bits` is for a 10- or 12-bit sensor that fills the low bits,
        and is by default that of the files which the bundle was made with.
        """
        return self._model.decoder.predict("", self._run(self._prepare(frame, order, bits)))

    __call__ = predict

    def logits(self, frame: Frame, *, order: str = "rgb", bits: int | None = None) -> np.ndarray:
        """The outputs: a logit for each of `labels`, a binary model's one, or an embedding.

        An anomaly model gives its score, and a segmenter a grid of logits for each class.
        """
        return np.asarray(self._run(self._prepare(frame, order, bits))[self._model.decoder.output])

    def predict_file(self, path: str | os.PathLike[str]) -> Prediction:
        return self._model.decoder.predict(str(path), self._run(self._loaded.load(Path(path))))

    def predict_clip(
        self, path: str | os.PathLike[str], *, stride: int = 1, smooth: int = 1
    ) -> Iterator[Prediction]:
        """One for every `stride`-th frame, averaged over the last `smooth`; then the clip's."""
        check_sampling(stride, smooth)
        answers = answer_clip(Path(path), self._loaded, self._run, stride, smooth)
        return (self._model.decoder.predict(str(path), outputs) for outputs in answers)

    def drift(
        self,
        images: Iterable[Frame | str | os.PathLike[str]],
        *,
        order: str = "rgb",
        bits: int | None = None,
    ) -> Drift:
        """Whether frames, files or folders differ from the images that the bundle was made with."""
        if not self._familiar:
            raise InputError(
                f"{self._model.name} keeps nothing of the images that it was made with. Make it "
                "again with --reject-unknown RATE, such as 0.02."
            )
        model, last, rows = self._model, self._loaded.last_stage(), []
        for prepared in prepared_from(images, last, order, bits):
            with self._lock:
                novelty = model.decoder.novelty(last.run(prepared))
            rows.append((novelty, *appearance(prepared.pixels, model.preprocessing)))
        return detect_drift(np.array(rows), Familiar(**self._familiar))

    def self_test(self) -> Outcome:
        """Raise an error unless this device gives the outputs that the bundle stores.

        Of several networks each is tested, and the outcome is that of the one nearest its limit.
        """
        with self._lock:
            outcomes = [
                run_self_test(x.model.with_self_test(), x.runner) for x in self._loaded.parts
            ]
        return max(outcomes, key=lambda each: each.logit_distance / each.tolerance)

    @property
    def _loaded(self) -> Composition:
        """An engine's threads do not survive a fork, so each process loads the model itself.

        That of the parent is kept, as closing it would wait for those threads.
        """
        if os.getpid() not in self._loaded_by_process:
            self._loaded_by_process.setdefault(os.getpid(), self._load(False))
        return self._loaded_by_process[os.getpid()]

    def _load(self, rebuild: bool) -> Composition:
        backend = load_backend(find_engine(self.engine))
        return compose(
            self._model, lambda part: backend.open_in_bundle(part, self._threads, rebuild)
        )

    def _prepare(self, frame: Frame, order: str, bits: int | None) -> Prepared:
        usual_bits = self._model.preprocessing.bits
        return self._loaded.prepare(camera_frame(frame, order, bits, usual_bits))

    def _run(self, prepared: Prepared) -> Outputs:
        with self._lock:
            return self._loaded.run(prepared)


_predictors: WeakSet[Predictor] = WeakSet()
_paused = threading.local()


def _pause_all() -> None:
    """A fork in the middle of a run would leave the child with locks that nothing releases."""
    _paused.locks = sorted((each._lock for each in list(_predictors)), key=id)
    for lock in _paused.locks:
        lock.acquire()


def _resume_all() -> None:
    for lock in _paused.locks:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause_all, after_in_parent=_resume_all, after_in_child=_resume_all)


def _engine_for(model: Deployable) -> str:
    """A laptop may try a GPU's bundle. A machine that has a GPU must use it, or fail."""
    if model.deployment.for_gpu and not is_jetson():
        try:
            Cuda()
        except VitedgeError:
            log.warning(
                "This bundle is for an NVIDIA GPU, and none is usable here. It runs on the CPU "
                "instead, with ONNX Runtime, which says nothing of its speed on a GPU."
            )
            return ONNXRUNTIME.name
    return model.deployment.engine


def map_folder(folder: Path | None, model: Deployable) -> MapFolder | None:
    if folder and not model.decoder.gives_map:
        raise InputError(
            f"{model.name} gives no map, as only an anomaly model or a segmenter does. Drop --maps."
        )
    return MapFolder(folder) if folder else None


def main(bundle: Path) -> int:
    parser = argparse.ArgumentParser(description="Classify images or clips with this bundle.")
    add = parser.add_argument
    add("images", nargs="*", type=Path, help="images, clips, or folders of them")
    add("--json", action="store_true", help="print a JSON object for each image")
    add("--maps", type=Path, metavar="DIR", help="write each image's map there, as a PNG")
    add("--stride", type=int, default=1, help="classify every Nth frame of a clip")
    add("--smooth", type=int, default=1, help="average over the last N classified frames")
    add("--threads", type=int, help="CPU threads (default: one for each core)")
    add("--engine", choices=ENGINES, help="what to run on (default: the bundle's own)")
    add("--self-test", action="store_true", help="check this device against the stored outputs")
    add("--drift", action="store_true", help="say whether the images differ from familiar ones")
    add("--rebuild", action="store_true", help="build the TensorRT engine afresh")
    given = parser.parse_args()
    if not (given.images or given.self_test or given.rebuild):
        parser.error("give images, or --self-test")
    if given.threads is not None and given.threads < 1:
        parser.error("--threads must be 1 or more")
    escape_unencodable_output()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    try:
        return _run(bundle, given)
    except VitedgeError as error:
        print(error.for_terminal(), file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _run(bundle: Path, given: argparse.Namespace) -> int:
    check_sampling(given.stride, given.smooth)
    files = expand_paths(given.images)
    predictor = Predictor(bundle, engine=given.engine, threads=given.threads, rebuild=given.rebuild)
    maps = map_folder(given.maps, predictor._model)
    if given.self_test:
        outcome = predictor.self_test()
        sentence = (
            f"The self-test passed with {predictor.engine}: on {outcome.images} images the logits "
            f"are {outcome.logit_distance:.2%} from the stored ones, of {outcome.tolerance:.0%} "
            "allowed."
        )
        record = {"passed": True, "engine": predictor.engine, **asdict(outcome)}
        print(json.dumps(record) if given.json else sentence)
    if given.drift:
        drift = predictor.drift(files)
        print(json.dumps(asdict(drift)) if given.json else drift)
        return DRIFTED if drift.drifted else 0
    for prediction in _predictions(predictor, files, given.stride, given.smooth):
        print(prediction.with_map_saved(maps).as_line(given.json), flush=True)
    return 0


def _predictions(
    predictor: Predictor, files: list[Path], stride: int, smooth: int
) -> Iterator[Prediction]:
    for are_clips, paths in groupby(files, is_clip):
        if are_clips:
            for path in paths:
                yield from predictor.predict_clip(path, stride=stride, smooth=smooth)
        else:
            yield from prefetch(predictor.predict_file, paths)
