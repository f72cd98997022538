"""A large frame as overlapping tiles, and their maps as one again."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Iterator, Sequence

import numpy as np

from .images import Picture
from .preprocessing import Preprocessing

# A stitched map has so many cells along a patch, as tiles need not start on each other's patches.
CELLS = 2


@dataclass(frozen=True)
class Tiles:
    """The `levels` of a whole region, at the model's scale. Without tiling, they are its input."""

    framing: Preprocessing
    levels: np.ndarray

    @classmethod
    def of(cls, region: Picture, framing: Preprocessing) -> Tiles:
        size = framing.resized_width_height(region.size)[::-1] if framing.tile else framing.size
        return cls(framing, np.asarray(replace(framing, size=size).framed(region)))

    @property
    def corners(self) -> list[tuple[int, int]]:
        return self.framing.tile_corners((self.levels.shape[1], len(self.levels)))

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.framing.from_levels(self.at(*corner)) for corner in self.corners)

    def middle(self) -> np.ndarray:
        """What `Preprocessing.normalised` gives."""
        top, left = map(self.framing.margin, self.levels.shape, self.framing.size)
        return self.framing.from_levels(self.at(left, top))

    def stitched(self, maps: Sequence[np.ndarray]) -> np.ndarray:
        """Where tiles overlap, the higher value holds."""
        shape = CELLS * np.array(maps[0].shape)
        scale = shape / self.framing.size
        whole = np.zeros(np.round(scale * self.levels.shape[:2]).astype(int), np.float32)
        for (left, top), values in zip(self.corners, maps):
            row, column = np.minimum(np.round(scale * (top, left)), whole.shape - shape).astype(int)
            part = whole[row : row + shape[0], column : column + shape[1]]
            np.maximum(part, values.repeat(CELLS, 0).repeat(CELLS, 1), out=part)
        return whole

    def at(self, left: int, top: int) -> np.ndarray:
        height, width = self.framing.size
        return self.levels[top : top + height, left : left + width]
