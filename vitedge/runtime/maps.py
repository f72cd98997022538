"""An anomaly map in an image's own pixels: as grey levels, as regions, and as a file."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from typing import Any, Iterator

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from .errors import InputError, first_line
from .inputs.images import DECODING_ERRORS
from .inputs.preprocessing import Geometry

MAX_REGIONS = 20
# In a PNG's text. No other file is ever written over.
MARK = "Software", "vitedge map"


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


class MapFolder:
    """Each map is named after its image, with a number if another file has that name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: set[str] = set()
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--maps {folder} is a file. Give a folder.")

    def save(self, levels: np.ndarray, stem: str) -> str:
        names = (f"{stem}-{at}.png" if at > 1 else f"{stem}.png" for at in count(1))
        path, text = self._folder / next(filter(self._is_free, names)), PngInfo()
        self._written.add(path.name.lower())
        text.add_text(*MARK)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(levels).save(path, pnginfo=text, compress_level=1)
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
