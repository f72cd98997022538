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
        whole, placed = self._placed(maps)
        for part, values in placed:
            np.maximum(part, values, out=part)
        return whole

    def blended(self, logits: Sequence[np.ndarray]) -> np.ndarray:
        """Where tiles overlap, each counts by how far the place is from its own edge."""
        down, across = (np.bartlett(side + 2)[1:-1] for side in logits[0].shape[1:])
        window = np.outer(down, across).astype(np.float32)[None]
        whole, placed = self._placed([np.concatenate([x * window, window]) for x in logits])
        for part, values in placed:
            part += values
        return np.asarray(whole[:-1] / whole[-1].clip(1e-12))

    def _placed(
        self, maps: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, Iterator[tuple[np.ndarray, np.ndarray]]]:
        """A blank map of the frame, and for each tile its part of that and its values there."""
        shape = CELLS * np.array(maps[0].shape[-2:])
        scale = shape / self.framing.size
        sides = np.round(scale * self.levels.shape[:2]).astype(int)
        whole = np.zeros((*maps[0].shape[:-2], *sides), np.float32)

        def place(corner: tuple[int, int], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            row, column = np.minimum(np.round(scale * corner[::-1]), sides - shape).astype(int)
            part = whole[..., row : row + shape[0], column : column + shape[1]]
            return part, values.repeat(CELLS, -2).repeat(CELLS, -1)

        return whole, map(place, self.corners, maps)

    def at(self, left: int, top: int) -> np.ndarray:
        height, width = self.framing.size
        return self.levels[top : top + height, left : left + width]
