"""Labelling a plot's points with textalloc. Every label has a leader line to its own point."""

import io
import unicodedata
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import textalloc
from matplotlib.axes import Axes

Place = tuple[float, float]
# In the figure's points: a marker's radius, and the space around a label.
MARKER, SPACE = 7, 2.5
_TIDY = {"avoid_label_lines_overlap": True, "avoid_crossing_label_lines": True}
# Past this many labels no tidy layout fits, and seeking one is slow.
MAX_TIDY = 30


def label_points(
    axes: Axes,
    places: Sequence[Place],
    texts: Sequence[str],
    lines: Sequence[tuple[Place, Place]],
    style: dict[str, Any],
) -> None:
    """Each try gives up more, until all labels have room. The first keeps them off `lines`."""
    xs, ys = np.array(places).T
    avoided = {
        "x_lines": [[a[0], b[0]] for a, b in lines],
        "y_lines": [[a[1], b[1]] for a, b in lines],
    }
    tidy: list[dict[str, Any]] = [
        {"max_distance": 0.3, **_TIDY, **(avoided if lines else {})},
        {"max_distance": 0.7, "nbr_candidates": 600, **_TIDY},
    ]
    crowded: list[dict[str, Any]] = [
        {"max_distance": 1, "nbr_candidates": count} for count in (2000, 12_000)
    ]
    sizes: Any = np.full(len(places), MARKER - SPACE)
    for settings in [*(tidy if len(places) <= MAX_TIDY else []), *crowded]:
        with redirect_stdout(io.StringIO()):  # it prints when it can place none
            placed: tuple[Any, ...] = textalloc.allocate(
                *(axes, xs, ys, list(map(_as_wide_as_shown, texts))),
                x_scatter=xs,
                y_scatter=ys,
                scatter_sizes=sizes,
                min_distance=(MARKER + SPACE) / axes.bbox.width,
                margin=SPACE / axes.bbox.width,
                draw_all=False,
                va="center",
                **settings | style,
            )
        *_, labels, leaders = placed
        if all(labels) or settings is crowded[-1]:
            break
        for artist in filter(None, [*labels, *leaders]):
            artist.remove()
    for number, (label, leader, text) in enumerate(zip(labels, leaders, texts, strict=True), 1):
        if label and leader:
            label.set(text=text, gid=f"label-{number}")
            leader.set(gid=f"leader-{number}")


def is_wide(char: str) -> bool:
    return unicodedata.east_asian_width(char) in ("W", "F")


def _as_wide_as_shown(text: str) -> str:
    """Matplotlib's own font lacks these characters, which a reader's shows a whole em wide."""
    return "".join("@" if is_wide(char) else char for char in text)
