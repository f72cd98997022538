"""Labels from a CSV file, as a spreadsheet or a script saves one."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path

from vitedge.runtime.inputs.files import INPUT_SUFFIXES
from vitedge.support.errors import InputError
from vitedge.support.files import read_text

TABLE_SUFFIXES = (".csv", ".tsv")
MAX_TABLE_BYTES = 200_000_000
DELIMITERS = ",;\t"
# These rows show the delimiter, and which column names the files.
FIRST_ROWS = 100
LABEL_HEADINGS = ("label", "class", "labelname", "classname", "category", "labels", "target")
ROLE_HEADINGS = ("split", "set", "subset")

_Line = tuple[int, list[str]]


@dataclass(frozen=True)
class Row:
    """`role` is its cell in a `split` column, in lower case."""

    path: Path
    label: str
    role: str = ""


def read_table(table: Path, files: Sequence[Path]) -> list[Row]:
    """One row for each of `files` that the table names."""
    text = re.sub(r'\A"?sep=."?(?=[\r\n])', "", read_text(table, MAX_TABLE_BYTES))
    finder = _Finder(files)
    delimiter, file_column = _layout(table, text, finder)
    lines = _lines(table, text, delimiter)
    first = _cell(lines[0][1], file_column)
    has_headings = not (finder.matches(first) or first.lower().endswith(INPUT_SUFFIXES))
    headings = lines.pop(0)[1] if has_headings else []
    columns = _Columns(table, headings, lines, file_column)
    rows: dict[Path, tuple[int, Row]] = {}
    for number, cells in lines:
        where = f"{table}, line {number}"
        path = finder.one(_cell(cells, file_column), where)
        row = Row(path, columns.label(cells, where), _cell(cells, columns.role).lower())
        if rows.setdefault(path, (number, row))[1] != row:
            raise InputError(
                f"{where} and line {rows[path][0]} disagree about {path.name}. Give each image one "
                "row, with one label."
            )
    return [rows[path][1] for path in sorted(rows)]


class _Finder:
    """A cell may hold a name, one with no ending, or a path from any machine."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._by_name = defaultdict[str, list[Path]](list)
        for path in files:
            # A spreadsheet takes 007 for a number, and saves 7.
            for name in {path.name, path.stem, path.stem.lstrip("0") or "0"}:
                self._by_name[_composed(name).casefold()].append(path)

    def matches(self, cell: str) -> list[Path]:
        parts = re.split(r"[\\/]+", _composed(cell))
        found = self._by_name.get(parts[-1].casefold(), [])

        def fit(path: Path) -> tuple[int, bool]:
            pairs = zip(reversed(path.parts[:-1]), reversed(parts[:-1]), strict=False)
            same = [_composed(ours).casefold() == theirs.casefold() for ours, theirs in pairs]
            is_exact = parts[-1] in (_composed(path.name), _composed(path.stem))
            return [*same, False].index(False), is_exact

        best = max(map(fit, found)) if len(found) > 1 else None
        return [path for path in found if best is None or fit(path) == best]

    def one(self, cell: str, where: str) -> Path:
        found = self.matches(cell)
        if len(found) > 1:
            raise InputError(
                f"{where}: '{cell}' could be {found[0]} or {found[1]}. Give its whole path."
            )
        if not found:
            raise InputError(f"{where}: there is no image '{cell}'. Mend or remove that row.")
        return found[0]


class _Columns:
    """Which column has the labels: one so headed, or the only other one, or one for each class."""

    def __init__(
        self, table: Path, headings: list[str], lines: list[_Line], file_column: int
    ) -> None:
        self._headings = headings
        named = {re.sub(r"[\W_]", "", name.lower()): at for at, name in enumerate(headings)}
        self.role = next((named[name] for name in ROLE_HEADINGS if name in named), None)
        filled = {at for _, cells in lines for at, cell in enumerate(cells) if cell}
        rest = sorted(filled - {file_column, self.role})
        # One with no heading holds pandas' row numbers, or notes.
        rest = [at for at in rest if _cell(headings, at)] or rest
        headed = [named[name] for name in LABEL_HEADINGS if named.get(name) in rest]
        self._labels = headed[:1] or rest
        ticks = {_cell(cells, at) for _, cells in lines for at in self._labels}
        if len(self._labels) != 1 and not (headings and self._labels and ticks <= {"0", "1"}):
            raise InputError(
                f"{table} has {len(rest) or 'no'} columns that could hold the labels. Give it a "
                "first row of headings, with `label` above them."
            )

    def label(self, cells: list[str], where: str) -> str:
        if len(self._labels) == 1:
            found = [cell for cell in [_cell(cells, self._labels[0])] if cell]
        else:
            found = [self._headings[at] for at in self._labels if cells[at] == "1"]
        if len(found) != 1:
            raise InputError(f"{where} has {len(found) or 'no'} labels. Give it one, or remove it.")
        return _composed(found[0])


def _layout(table: Path, text: str, finder: _Finder) -> tuple[str, int]:
    """The delimiter and the column under which most cells name a file."""

    def merit(cells: list[str]) -> tuple[bool, bool, int]:
        found = {path for cell in cells for path in finder.matches(cell)[:1]}
        has_endings = any(cell.lower().endswith(INPUT_SUFFIXES) for cell in cells)
        return bool(found) and has_endings, bool(found and cells[0]), len(found)

    merits = {}
    for delimiter in DELIMITERS:
        rows = [cells for _, cells in _lines(table, text, delimiter, FIRST_ROWS)]
        for column in range(len(rows[0]) if rows and len(rows[0]) > 1 else 0):
            merits[delimiter, column] = merit([_cell(cells, column) for cells in rows])
    if not any(count for *_, count in merits.values()):
        raise InputError(
            f"{table} names none of the images. Give a row for each, with its file name and its "
            "label, and commas, semicolons or tabs between."
        )
    return max(merits, key=merits.__getitem__)


def _lines(table: Path, text: str, delimiter: str, most: int | None = None) -> list[_Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    stripped = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    try:
        filled = islice((line for line in stripped if any(line[1])), most)
        return list(dropwhile(_is_title, filled))
    except csv.Error as error:
        raise InputError(
            f"{table}, line {reader.line_num} is not valid CSV ({error}). Look for a stray quote."
        ) from error


def _is_title(line: _Line) -> bool:
    first, *others = filter(None, line[1])
    return not others and bool(line[1][0]) and not first.lower().endswith(INPUT_SUFFIXES)


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _composed(text: str) -> str:
    """macOS stores an accent apart from its letter, and a keyboard types them as one."""
    return unicodedata.normalize("NFC", text)
