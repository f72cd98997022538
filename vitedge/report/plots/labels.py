"""Labelling a plot's points with textalloc. Every label has a leader line to its own point."""

import io
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import textalloc
from matplotlib.axes import Axes

Place = tuple[float, float]
# In the figure's points: a marker's radius, the room around it, and the space around a label.
MARKER, CLEARANCE, SPACE = 7, 16, 2.5
_TIDY = {"avoid_label_lines_overlap": True, "avoid_crossing_label_lines": True}


def label_points(
    axes: Axes,
    labelled: Mapping[str, Place],
    texts: Sequence[str],
    points: Sequence[Place],
    lines: Sequence[tuple[Place, Place]],
    style: dict[str, Any],
) -> None:
    """Each try gives up more, until all labels have room. The first keeps them off `lines`.

    A label stays well clear of all `points`, so that only its leader says whose it is.
    """
    (xs, ys), avoided_points = np.array([*labelled.values()]).T, np.array(points).T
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
    for settings in [*tidy, *crowded]:
        clearance = MARKER if settings is crowded[-1] else CLEARANCE
        sizes: Any = np.full(len(points), clearance - SPACE)
        with redirect_stdout(io.StringIO()):  # it prints when it can place none
            placed: tuple[Any, ...] = textalloc.allocate(
                *(axes, xs, ys, list(map(_as_wide_as_shown, texts))),
                x_scatter=avoided_points[0],
                y_scatter=avoided_points[1],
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
    for name, label, leader, text in zip(labelled, labels, leaders, texts, strict=True):
        if label and leader:
            label.set(text=text, gid=f"label-{name}")
            leader.set(gid=f"leader-{name}")


def is_wide(char: str) -> bool:
    return unicodedata.east_asian_width(char) in ("W", "F")


def _as_wide_as_shown(text: str) -> str:
    """Matplotlib's own font lacks these characters, which a reader's shows a whole em wide."""
    return "".join("@" if is_wide(char) else char for char in text)
