"""A model's map in an image's own pixels: of anomalies or of classes, and as a file."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import count, product
from pathlib import Path
from typing import Any, Iterator, Union

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from .errors import InputError, first_line
from .inputs.images import DECODING_ERRORS
from .inputs.preprocessing import Geometry

MAX_REGIONS = 20
# In a PNG's text. No other file is ever written over.
MARK = "Software", "vitedge map"
# Of a pixel that a model does not see, or that a mask ignores.
NO_CLASS = 255
VALUES_AT_ONCE = 4_000_000


@dataclass(frozen=True, eq=False)
class AnomalyMap:
    """`scores` has one for each patch. A part is rejected from the `threshold` up."""

    scores: np.ndarray
    geometry: Geometry
    threshold: float

    def levels(self) -> np.ndarray:
        """For each pixel, from 0 to 255. The threshold is at 128, and no score saturates."""
        squares = np.square(self.scores.clip(0))
        shares = squares / (squares + max(self.threshold**2, 1e-12))
        return self.geometry.lay_back(255 * shares + 0.5).astype(np.uint8)

    def picture(self) -> Image.Image:
        return Image.fromarray(self.levels())

    def regions(self) -> list[dict[str, Any]]:
        """Those of touching patches that reach the threshold, worst first."""
        found: list[dict[str, Any]] = [
            {"box": self._box(rows, columns), "score": float(self.scores[rows, columns].max())}
            for rows, columns in _components(self.scores >= self.threshold)
        ]
        return sorted(found, key=lambda each: -each["score"])[:MAX_REGIONS]

    def _box(self, rows: np.ndarray, columns: np.ndarray) -> list[int]:
        (left, top, right, bottom), region = self.geometry.seen, self.geometry.region
        down, across = np.divide((bottom - top, right - left), self.scores.shape)
        starts = left + across * columns.min(), top + down * rows.min()
        ends = left + across * (columns.max() + 1), top + down * (rows.max() + 1)
        box = [*map(math.floor, starts), *map(math.ceil, ends)]
        return list(np.clip(box, region[:2] * 2, region[2:] * 2).tolist())


def _components(ticks: np.ndarray) -> Iterator[np.ndarray]:
    """The rows and columns of each, by a flood fill. A device has no SciPy."""
    left = {(row, column) for row, column in np.argwhere(ticks).tolist()}
    while left:
        found = [left.pop()]
        for row, column in found:
            around = left.intersection(
                product((row - 1, row, row + 1), (column - 1, column, column + 1))
            )
            left -= around
            found += around
        yield np.array(found).T


@dataclass(frozen=True, eq=False)
class ClassMap:
    """`logits` are (classes, rows, columns), and cover the model's input."""

    logits: np.ndarray
    geometry: Geometry

    def levels(self) -> np.ndarray:
        return self._classes

    def picture(self) -> Image.Image:
        return with_palette(self._classes)

    @cached_property
    def _classes(self) -> np.ndarray:
        """The argmax of the logits, once they are enlarged bilinearly.

        Amid four cells of one class, that class wins. So only pixels near an edge are worked out.
        """
        cells = np.ascontiguousarray(self.logits.transpose(1, 2, 0))
        best = cells.argmax(2).astype(np.uint8)
        wider = np.pad(best, (0, 1), "edge")
        is_edge = (wider[1:, :-1] != best) | (wider[:-1, 1:] != best) | (wider[1:, 1:] != best)
        (x, left, right, across), (y, upper, lower, down) = map(self._taps, (0, 1))
        whole = np.full(self.geometry.size[::-1], NO_CLASS, np.uint8)
        flat, width = cells.reshape(best.size, -1), best.shape[1]
        at_once = max(VALUES_AT_ONCE // max(len(left) * flat.shape[1], 1), 1)
        for start in range(0, len(upper), at_once):
            band = upper[start : start + at_once]
            found = best[band][:, left]
            rows, columns = np.nonzero(is_edge[band][:, left])
            sides = []
            for line in (width * upper[start + rows], width * lower[start + rows]):
                first, second = (flat.take(line + side[columns], axis=0) for side in (left, right))
                sides.append(first + (second - first) * across[columns])
            found[rows, columns] = (sides[0] + (sides[1] - sides[0]) * down[start + rows]).argmax(1)
            whole[y + start : y + start + len(band), x : x + len(left)] = found
        return whole

    def _taps(self, axis: int) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
        """The first pixel that is seen, and for each its two cells and the share of the second."""
        (start, end), (low, high) = self.geometry.seen[axis::2], self.geometry.region[axis::2]
        first, cells = max(low, round(start)), self.logits.shape[2 - axis]
        pixels = np.arange(first, min(high, round(end)))
        places = ((pixels + 0.5 - start) * cells / (end - start) - 0.5).clip(0, cells - 1)
        before = places.astype(np.intp)
        shares = (places - before).astype(np.float32)[:, None]
        return first, before, np.minimum(before + 1, cells - 1), shares


Map = Union[AnomalyMap, ClassMap]


def with_palette(classes: np.ndarray) -> Image.Image:
    """In the colours of PASCAL VOC, which deals an index's bits out among the channels."""
    indices, picture = np.arange(256)[:, None], Image.fromarray(classes)
    colours = sum((indices >> 3 * bit + np.arange(3) & 1) << 7 - bit for bit in range(3))
    picture.putpalette(np.asarray(colours, np.uint8).tobytes())
    return picture


class MapFolder:
    """Each map is named after its image, with a number if another file has that name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: set[str] = set()
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--maps {folder} is a file. Give a folder.")

    def save(self, picture: Image.Image, stem: str) -> str:
        names = (f"{stem}-{at}.png" if at > 1 else f"{stem}.png" for at in count(1))
        path, text = self._folder / next(filter(self._is_free, names)), PngInfo()
        self._written.add(path.name.lower())
        text.add_text(*MARK)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            picture.save(path, pnginfo=text, compress_level=1)
        except OSError as error:
            raise InputError(
                f"{path} cannot be written ({first_line(error)}). Give another --maps."
            ) from error
        return str(path)

    def _is_free(self, name: str) -> bool:
        if name.lower() in self._written:
            return False
        try:
            with Image.open(self._folder / name) as earlier:
                return bool(earlier.info.get(MARK[0]) == MARK[1])
        except DECODING_ERRORS:
            return not (self._folder / name).exists()
