"""A table of text, whose cells may also carry a bar or a shade. Each view draws it its own way."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Cell:
    """`bar` and `shade` run from 0 to 1."""

    text: str
    bar: float | None = None
    shade: float | None = None


@dataclass(frozen=True)
class Table:
    """The first `text_columns` hold words, and the rest figures. Row `marked` stands out."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    caption: str = ""
    text_columns: int = 1
    marked: int | None = None

    @property
    def cells(self) -> list[list[Cell]]:
        return [[Cell(x) if isinstance(x, str) else x for x in row] for row in self.rows]

    @property
    def texts(self) -> list[list[str]]:
        return [[cell.text for cell in row] for row in self.cells]


def share(value: float | None, most: float) -> float:
    return min(max((value or 0) / most, 0), 1) if most > 0 else 0


def shaded_grid(
    grid: Sequence[Sequence[float]], form: str, scale: float = 1, power: float = 1
) -> list[list[str | Cell]]:
    """Rows are numbered from 0, and padded to one length. A `power` below 1 lifts faint cells."""
    most, width = max(map(max, grid)), max(map(len, grid))
    return [
        [
            str(index),
            *(Cell(form.format(scale * each), shade=share(each, most) ** power) for each in row),
            *[""] * (width - len(row)),
        ]
        for index, row in enumerate(grid)
    ]
