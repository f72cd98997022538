"""Putting each label near its point, where it covers no other label and no point."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# In ems, and generous, as it is the reader's browser that picks the font.
NARROW, WIDE, LINE = 0.64, 1.05, 1.4
MARKER = 7
STEP = 8


@dataclass(frozen=True)
class Box:
    """About its centre, in the figure's points."""

    x: float
    y: float
    width: float
    height: float

    def nearest(self, x: float, y: float) -> tuple[float, float]:
        return (
            float(np.clip(x, self.x - self.width / 2, self.x + self.width / 2)),
            float(np.clip(y, self.y - self.height / 2, self.y + self.height / 2)),
        )


def text_size(text: str, font_size: float) -> tuple[float, float]:
    ems = sum(WIDE if _is_wide(char) else NARROW for char in text)
    return ems * font_size + 2, LINE * font_size


def place_labels(
    anchors: Sequence[tuple[float, float]],
    sizes: Sequence[tuple[float, float]],
    area: Box,
    avoided: Sequence[Box] = (),
) -> list[Box | None]:
    """A label for which there is no room gets None. `avoided` are spared if they can be."""
    taken = [Box(x, y, 2 * MARKER, 2 * MARKER) for x, y in anchors]
    found: list[Box | None] = []
    for anchor, size in zip(anchors, sizes, strict=True):
        centres = _centres(size, area)
        gaps = (abs(centres - anchor) - np.array(size) / 2).clip(min=0)
        costs = np.hypot(*gaps.T) + 0.15 * abs(centres - anchor)[:, 1]
        costs += 1.5 * STEP * _overlaps(centres, size, avoided)
        costs[_overlaps(centres, size, taken) > 0] = np.inf
        is_placed = len(costs) and costs.min() < np.inf
        x, y = centres[costs.argmin()].tolist() if is_placed else (0, 0)
        found.append(Box(x, y, *size) if is_placed else None)
        taken += filter(None, found[-1:])
    return found


def _centres(size: tuple[float, float], area: Box) -> np.ndarray:
    across, down = max(area.width - size[0], 0) / 2, max(area.height - size[1], 0) / 2
    grid = np.mgrid[-across : across : STEP / 2, -down : down : STEP / 2]
    return np.asarray(grid.reshape(2, -1).T + np.array([area.x, area.y]))


def _overlaps(centres: np.ndarray, size: tuple[float, float], boxes: Sequence[Box]) -> np.ndarray:
    counts = np.zeros(len(centres))
    for box in boxes:
        is_level = abs(centres[:, 1] - box.y) < (size[1] + box.height) / 2
        counts += is_level & (abs(centres[:, 0] - box.x) < (size[0] + box.width) / 2)
    return counts


def _is_wide(char: str) -> bool:
    return char in "mwMW@%…" or char.isupper() or unicodedata.east_asian_width(char) in ("W", "F")
