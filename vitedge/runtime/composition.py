"""A loaded bundle, be it a single model, a cascade or a tiled one, and a clip through it.

Predicting, scoring and timing all see a `Composition`, and only `compose` knows which.
"""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from typing import Callable, Iterable, Iterator

import numpy as np
from PIL import Image

from .backends import Runner
from .blank import measure
from .decoding import BARRED, IMAGE_SIZE, PASSED_ON, Outputs, confidence, is_known
from .deployable import Deployable
from .errors import InputError
from .inputs.images import ClipFrame, Picture, frames
from .inputs.preprocessing import SomePicture
from .inputs.tiles import Tiles
from .machine import prefetch
from .manifest import NOVELTY_NAME, OUTPUT_NAME

MAX_STRIDE, MAX_SMOOTHED = 1_000_000, 10_000
TILES_AT_ONCE = 4


@dataclass(frozen=True)
class Prepared:
    """The first part's input, or the middle one of its `tiles`, from an image of that `size`.

    The `region` of interest is kept only if a later part may need it.
    """

    pixels: np.ndarray
    size: tuple[int, int]
    region: Picture | None = None
    tiles: Tiles | None = None


class Composition(ABC):
    """Images may be prepared in other threads, while one is run."""

    model: Deployable

    @property
    @abstractmethod
    def parts(self) -> list[Single]:
        """Its networks, in the order in which they run."""

    @property
    def stays_loaded(self) -> bool:
        return self.parts[0].runner.stays_loaded

    @property
    def on_gpu(self) -> bool:
        return self.parts[0].runner.on_gpu

    def load(self, path: Path) -> Prepared:
        return self.prepare(self.model.preprocessing.decode(path), str(path))

    def prepare(self, image: SomePicture, name: str = "A frame") -> Prepared:
        region = self.model.preprocessing.region(image, name)
        pixels = self.parts[0].model.preprocessing.normalised(region)
        return Prepared(pixels, image.size, region if self.parts[1:] else None)

    def run(self, prepared: Prepared) -> Outputs:
        found = {**self._answer(prepared), IMAGE_SIZE: prepared.size}
        if gate := self.model.decoder.gate:
            measures = measure(prepared.pixels, self.parts[0].model.preprocessing)
            found[BARRED] = bool(gate.blank.is_blank(measures))
        return found

    def last_stage(self) -> Composition:
        """What has the last word."""
        return self

    def worst_case(self) -> Composition:
        """The same, doing all that it can for every image."""
        return self

    @abstractmethod
    def timed_run(self, file: Path | None, at_worst: bool, batch_size: int) -> Callable[[], object]:
        """Its work on one input that is prepared now, from that file or else from noise."""

    @abstractmethod
    def _answer(self, prepared: Prepared) -> Outputs: ...


class Single(Composition):
    def __init__(self, model: Deployable, runner: Runner) -> None:
        self.model, self.runner = model, runner

    @property
    def parts(self) -> list[Single]:
        return [self]

    def infer(self, pixels: np.ndarray) -> Outputs:
        """Neither the pixels nor the outputs have a batch axis."""
        found: Outputs = {name: x[0] for name, x in self.runner.outputs(pixels[None]).items()}
        if NOVELTY_NAME in found:
            found[NOVELTY_NAME] = found[NOVELTY_NAME].item()
        elif NOVELTY_NAME in self.model.outputs:
            raise InputError(
                f"{self.model.name} rejects unknown images, and this engine runs only its "
                "checkpoint, which cannot. Use --target tensorrt or onnxruntime-cuda."
            )
        return found

    def timed_run(self, file: Path | None, at_worst: bool, batch_size: int) -> Callable[[], object]:
        given, decoder = self.load(file) if file else None, self.model.decoder
        pixels = given.pixels[None] if given else self.runner.sample_input(batch_size)
        size = given.size if given else self.model.usual_size
        if not decoder.has_work:
            return partial(self.runner, pixels)
        return lambda: [
            decoder.pixels_of({decoder.output: each, IMAGE_SIZE: size})
            for each in self.runner(pixels)
        ]

    def _answer(self, prepared: Prepared) -> Outputs:
        return self.infer(prepared.pixels)


class Cascade(Composition):
    """The answer of `quick` stands if its confidence is at least `threshold`."""

    def __init__(self, quick: Single, last: Single, threshold: float) -> None:
        self.model, self.quick, self.last, self.threshold = last.model, quick, last, threshold

    @property
    def parts(self) -> list[Single]:
        return [self.quick, self.last]

    def last_stage(self) -> Composition:
        return self.last

    def worst_case(self) -> Composition:
        return Cascade(self.quick, self.last, math.inf)

    def timed_run(self, file: Path | None, at_worst: bool, batch_size: int) -> Callable[[], object]:
        quick, last = (part.timed_run(file, at_worst, batch_size) for part in self.parts)
        return lambda: (confidence(np.asarray(quick())), at_worst and last())

    def _answer(self, prepared: Prepared) -> Outputs:
        """An image that is unknown to the quick stage is passed on, however sure that is."""
        found = self.quick.infer(prepared.pixels)
        if confidence(found[OUTPUT_NAME]) >= self.threshold and is_known(found):
            return found
        assert prepared.region is not None
        pixels = self.model.preprocessing.normalised(prepared.region)
        return {**self.last.infer(pixels), PASSED_ON: True}


class Tiled(Single):
    """A frame's outputs are stitched from those of its tiles."""

    def prepare(self, image: SomePicture, name: str = "A frame") -> Prepared:
        framing = self.model.preprocessing
        tiles = Tiles.of(framing.region(image, name), framing)
        return Prepared(tiles.middle(), image.size, tiles=tiles)

    def timed_run(self, file: Path | None, at_worst: bool, batch_size: int) -> Callable[[], object]:
        """So many frames of those that the bundle was made with."""
        if (decoder := self.model.decoder).has_work:
            width, height = self.model.usual_size
            noise = np.random.default_rng(0).integers(256, size=(height, width), dtype=np.uint8)
            given = self.load(file) if file else self.prepare(Image.fromarray(noise))
            return lambda: [decoder.pixels_of(self.run(given)) for _ in range(batch_size)]
        pixels, count = self.runner.sample_input(1)[0], self.model.manifest["tiles"]
        return lambda: self._infer_tiles(repeat(pixels, batch_size * count))

    def _answer(self, prepared: Prepared) -> Outputs:
        assert prepared.tiles
        found = self._infer_tiles(prepared.tiles)
        joined = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
        return self.model.decoder.stitched(prepared.tiles, joined)

    def _infer_tiles(self, inputs: Iterable[np.ndarray]) -> list[dict[str, np.ndarray]]:
        """An engine that is built for one size of batch has the last one filled up."""
        left, found, runner = iter(inputs), [], self.runner
        while some := list(islice(left, runner.fixed_batch or TILES_AT_ONCE)):
            filled = some + some[:1] * ((runner.fixed_batch or 0) - len(some))
            outputs = runner.outputs(np.stack(filled))
            found.append({name: values[: len(some)] for name, values in outputs.items()})
        return found


def compose(model: Deployable, open_runner: Callable[[Deployable], Runner]) -> Composition:
    if cascade := model.manifest.get("cascade"):
        quick, last = (Single(part, open_runner(part)) for part in model.parts)
        return Cascade(quick, last, float(cascade["threshold"]))
    kind = Tiled if model.preprocessing.tile else Single
    return kind(model, open_runner(model))


def check_sampling(stride: int, smooth: int = 1) -> None:
    for flag, count, most in (("stride", stride, MAX_STRIDE), ("smooth", smooth, MAX_SMOOTHED)):
        if not 1 <= count <= most:
            raise InputError(f"--{flag} is {count}. Give 1 to {most:,} frames.")


def answer_clip(
    path: Path, loaded: Composition, run: Callable[[Prepared], Outputs], stride: int, smooth: int
) -> Iterator[Outputs]:
    """For each frame, the mean of the last `smooth`; and then that of the whole clip.

    A frame passes only if it also does alone, or its neighbours would hide a defect. A clip passes
    only if all of those frames do. A frame has its own novelty, and the clip their mean.
    """
    decoder = loaded.model.decoder

    def prepare(frame: ClipFrame) -> tuple[Outputs, Prepared]:
        place = {"frame": frame.number, "seconds": frame.seconds}
        return place, loaded.prepare(frame.image(), str(path))

    recent: deque[np.ndarray] = deque(maxlen=smooth)
    started, total, count = time.perf_counter(), np.array(decoder.add.identity), 0
    novelties, is_barred = 0.0, False
    for place, prepared in prefetch(prepare, frames(path, stride)):
        found = run(prepared)
        recent.append(decoder.term(decoder.values(found).astype(np.float64)))
        total, count = decoder.add(total, recent[-1]), count + 1
        novelties += found.get(NOVELTY_NAME, 0)
        smoothed = decoder.mean(decoder.add.reduce(np.stack(recent)), len(recent))
        found = {**found, **place, decoder.output: smoothed, BARRED: not decoder.judge(found)[0]}
        is_barred = is_barred or not decoder.judge(found)[0]
        yield found
    whole = {decoder.output: decoder.mean(total, count), BARRED: is_barred, "frames": count}
    if NOVELTY_NAME in loaded.model.outputs:
        whole[NOVELTY_NAME] = novelties / count
    yield {**whole, "fps": count / (time.perf_counter() - started)}
