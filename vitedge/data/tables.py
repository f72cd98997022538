"""Labels from a table. Every row is used or named, and no column is chosen by a guess."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vitedge.data import named_files
from vitedge.data.folders import Label
from vitedge.data.labels import whole_number_form
from vitedge.data.named_files import NamedFiles, composed, has_ending
from vitedge.data.table_files import FIRST_ROWS, TEST, UNLABELLED, Line, SplitColumns, TableFile
from vitedge.support.messages import InputError, log, suggestion

SEPARATORS = ";", "|", ",", " "
# With fewer rows of several labels, they are more likely slips.
MIN_ROWS, MIN_SHARE = 3, 0.05
TICKS = {"0": False, "1": True, "false": False, "true": True}
FILE_HEADING = re.compile(r"(image|img|photo|picture|file)(file)?(name|path|url|id)?|path|url")
LABEL_HEADINGS = (
    *("label", "class", "labelname", "classname", "category", "labels", "target", "choice"),
)
FOLD_HEADINGS = ("fold", "kfold", "foldid", "cvfold")
# The side of each row, in a table that has folds and does not say which of them scores.
IN_A_FOLD = "fold"
ROW_NUMBER_HEADINGS = ("", "unnamed0", "index")
# What spreadsheets, pandas, R and SQL write for no value. "None" is a class wherever defects are.
NO_VALUE = re.compile(
    r"#(N/A|NV|N/D|[A-ZÄÖÜÉ¡¿/0]+[!?])|Err:\d+|[Nn]/[Aa]|NA|<NA>|NaN|nan|NULL|null|\\N|"
)


def multi_hot_labels(cells: Sequence[str]) -> dict[str, list[str]] | None:
    """The labels of each cell, if all are lists of ticks, such as [0, 1, 0].

    A label is named by its place. Zeros pad those, so that the names sort as the ticks stand.
    """
    words = {cell: re.findall(r"[^\s,;|\[\]()'\"]+", cell.lower()) for cell in cells if cell}
    ticks = {cell: [TICKS.get(re.sub(r"\.0*$", "", x)) for x in words[cell]] for cell in words}
    lengths = {len(row) for row in ticks.values()}
    if len(lengths) != 1 or min(lengths) < 2 or any(None in row for row in ticks.values()):
        return None
    digits = len(str(min(lengths) - 1))
    return {c: [f"{at:0{digits}}" for at, x in enumerate(row) if x] for c, row in ticks.items()}


def separator_in(rows: Sequence[list[str]], is_certain: bool) -> str:
    """What parts the labels within a cell, if anything does.

    A class's own name may hold any of them, so the parts must also occur apart. If it `is_certain`
    that there are several labels, only a space needs that proof, and in any other cell.
    """
    if any(len(row) > 1 for row in rows):
        return ""
    cells = {cell for row in rows for cell in row}
    for separator in SEPARATORS:
        sets = [set(split_labels([cell], separator)) for cell in cells]
        joined = [each for each in sets if len(each) > 1]
        alone = {name for each in sets if len(each) == 1 for name in each}
        has_known_part = any(alone & each for each in joined)
        if joined and is_certain and (separator != " " or has_known_part):
            return separator
        recurs = len(set().union(*joined)) < sum(map(len, joined))
        if separator in ";|" and (has_known_part or recurs):
            return separator
        if separator != " " and 2 * sum(each <= alone for each in joined) > len(joined):
            return separator
    return ""


def doubtful_list(rows: Sequence[list[str]]) -> str | None:
    """A cell with commas or spaces, if such cells look like the combinations of a few labels."""
    cells = sorted({row[0] for row in rows if len(row) == 1})
    for separator in ", " if all(len(row) < 2 for row in rows) else "":
        sets = {cell: set(split_labels([cell], separator)) for cell in cells}
        joined = [cell for cell in cells if len(sets[cell]) > 1]
        of_known = [cell for cell in joined if sets[cell] <= sets.keys()]
        has_few_parts = len(set().union(*sets.values())) < len(cells)
        # In classes such as "dent, deep" and "scratch, light", each word keeps its place.
        placed = {x for cell in joined for x in enumerate(split_labels([cell], separator))}
        words_move = len(placed) > len({word for _, word in placed})
        if joined and ((has_few_parts and words_move) or 2 * len(of_known) > len(joined)):
            return (of_known or joined)[0]
    return None


def split_labels(listed: list[str], separator: str) -> list[str]:
    parts = (part for cell in listed for part in (cell.split(separator) if separator else [cell]))
    return [part.strip() for part in parts if part.strip()]


def shows_several_labels(rows: Sequence[list[str]]) -> bool:
    return sum(len(row) > 1 for row in rows) >= max(MIN_ROWS, MIN_SHARE * len(rows))


@dataclass(frozen=True)
class Row:
    """It has a `side` if the table is split."""

    path: Path
    label: Label
    side: str = ""


def read_table(
    path: Path,
    files: NamedFiles,
    label_column: str | None = None,
    multi_label: bool | None = None,
    has_labels: bool = True,
) -> list[Row]:
    """One row for each image that the table names. By default it says if it is `multi_label`.

    Unless it `has_labels`, it only lists the images, and perhaps their sides.
    """
    table = _Table(TableFile(path), files, label_column, has_labels)
    table.find_label_sets(multi_label if has_labels else False)
    files.note_folders([line[table.file_column] for line in table.lines])
    table.check_cells(table.headings, f"{path}, {table.headings.place}")
    rows, skipped = dict[Path, tuple[Line, Row]](), []
    for line in table.lines:
        where, cell = f"{path}, {line.place}", line[table.file_column]
        table.check_cells(line, where)
        side = table.split.side(line, where) or (IN_A_FOLD if table.has_folds else "")
        if (label := table.label(line, where, side) if has_labels else "") is None:
            skipped.append(where)
            continue
        row = Row(files.one(cell, where), label, side)
        earlier, other = rows.setdefault(row.path, (line, row))
        if other != row:
            raise InputError(
                f"{where} and {earlier.place} disagree about {row.path.name}. Give each image one "
                "row, with one label."
            )
    if not rows:
        raise InputError(f"{path} labels no image. Give a row for each.")
    if skipped:
        log.warning("%s was not labelled, and is left out (%d such).", skipped[0], len(skipped))
    return [rows[image][1] for image in sorted(rows)]


def headings_of(path: Path) -> set[str]:
    """In plain letters, under the delimiter that gives the most. A lone column has none."""
    with suppress(InputError):
        file = TableFile(path)
        first = (line for each in file.delimiters for line in file.lines(each, FIRST_ROWS)[:1])
        return max(({*map(_plain, line.cells)} for line in first), key=len, default=set())
    return set()


def has_label_heading(path: Path) -> bool:
    return not headings_of(path).isdisjoint(LABEL_HEADINGS)


def lacks_labels(table: Path, like: Path, label_column: str | None) -> bool:
    """Whether it is `like` another table but for the labels, as that of a contest's test set is."""
    own, wanted = headings_of(table), {_plain(label_column)} if label_column else LABEL_HEADINGS
    return len(own) < 2 or (own < headings_of(like) and own.isdisjoint(wanted))


class _Table:
    """Which column of a file holds what."""

    def __init__(
        self, file: TableFile, files: NamedFiles, label_column: str | None, has_labels: bool
    ) -> None:
        self._path, self._files = file.path, files
        self._is_multi_label, self._separator = False, ""
        self._delimiter = _delimiter(file, files)
        first, *rest = file.lines(self._delimiter)
        has_headings = file.is_json or _is_headings(first, rest, files)
        self.headings = first if has_headings else Line("", [])
        self.lines = rest if has_headings else [first, *rest]
        self._plain = [_plain(heading) for heading in self.headings.cells]
        self._is_export = named_files.is_export(self._plain)
        filled = sorted({at for line in self.lines for at, cell in enumerate(line.cells) if cell})
        given = [] if label_column is None else [self._headed(label_column)]
        self.file_column = self._file_column([at for at in filled if at not in given])
        rest_of = [at for at in filled if at not in (self.file_column, *given)]
        headed = self._under(LABEL_HEADINGS, rest_of)
        others, is_labelled = [at for at in rest_of if at not in headed], given or headed
        self.split = SplitColumns.find(
            self._path, self.headings, self.lines, others, bool(is_labelled) or not has_labels
        )
        rest_of = [at for at in rest_of if at not in self.split.columns]
        # As the only column, or as one of those that tick classes, a fold is a kind of defect.
        are_labels = not is_labelled and (len(rest_of) == 1 or self._are_ticks(rest_of))
        folds = [] if are_labels else self._under(FOLD_HEADINGS, rest_of)
        self.has_folds = any(len({line[at] for line in self.lines}) > 1 for at in folds)
        rest_of = [at for at in rest_of if at not in folds]
        if has_labels:
            self._labels = given or self._label_columns(rest_of)
            self._multi_hot = multi_hot_labels([line[self._labels[0]] for line in self.lines])

    def find_label_sets(self, multi_label: bool | None) -> None:
        if multi_label is not False:
            listed = [self._listed(line) for line in self.lines]
            self._separator = separator_in(listed, is_certain=bool(multi_label))
            if not (self._separator or multi_label) and (cell := doubtful_list(listed)):
                raise InputError(
                    f"In {self._path}, '{cell}' could be one class, or several labels. Say which, "
                    "with --output classes or --output multi-label."
                )
            sets = [split_labels(each, self._separator) for each in listed]
            self._is_multi_label = multi_label or shows_several_labels(sets)

    def check_cells(self, line: Line, where: str) -> None:
        """A quote that is never closed takes the rows after it into one cell."""
        later = (part for cell in line.cells for part in re.split(r"[\r\n]+", cell)[1:])
        for row in (Line("", part.split(self._delimiter)) for part in later):
            if row.cells[1:] and self._files.matches(row[self.file_column].strip(' "')):
                raise InputError(
                    f"{where} has a cell that holds more rows. Look for a stray quote."
                )
        if self.headings.cells and any(line.cells[len(self.headings.cells) :]):
            raise InputError(
                f"{where} has more cells than there are headings. Put quotes around text that "
                "holds a delimiter, or give that column a heading."
            )

    def label(self, line: Line, where: str, side: str) -> Label | None:
        """None for a task that nobody submitted in Label Studio, or a row of a blind test set."""
        found = split_labels(self._listed(line), self._separator)
        is_blind = side == UNLABELLED or (side == TEST and not self._is_multi_label)
        if not found and (is_blind or (self._is_export and not self._was_submitted(line))):
            return None
        if any("\n" in name or "\r" in name for name in found):
            raise InputError(f"{where} ends a label of several lines. Look for a stray quote.")
        cell = line[self._labels[0]]
        # An empty cell has no labels, but `#N/A` is a lookup that failed.
        if self._is_multi_label and not (cell and NO_VALUE.fullmatch(cell)):
            return tuple(sorted({self._as_number(composed(name)) for name in found}))
        if len(found) != 1:
            held = f", but only '{line[self._labels[0]]}'" if line[self._labels[0]] else ""
            count = f"{len(found)} labels" if found else f"no labels{held * (not self._labels[1:])}"
            raise InputError(
                f"{where} has {count}. Give it one, or remove it. If the model gives an image any "
                "number of labels, say --output multi-label."
            )
        return self._as_number(composed(found[0]))

    def _listed(self, line: Line) -> list[str]:
        if len(self._labels) > 1:
            return [self.headings[at] for at in self._labels if TICKS[self._tick(line[at])]]
        cell = line[self._labels[0]]
        return self._multi_hot.get(cell, []) if self._multi_hot else _choices(cell)

    def _was_submitted(self, line: Line) -> bool:
        columns = self._under(named_files.OF_AN_ANNOTATION, range(len(self._plain)))
        return any(line[at] for at in columns)

    def _as_number(self, cell: str) -> str:
        """Where semicolons part the cells, a comma is the decimal mark."""
        return whole_number_form(
            re.sub(r"^(\d+),0+$", r"\1", cell) if self._delimiter == ";" else cell
        )

    def _tick(self, cell: str) -> str:
        return self._as_number(cell).lower()

    def _are_ticks(self, columns: Sequence[int]) -> bool:
        return all(self._tick(line[at]) in TICKS for line in self.lines for at in columns)

    def _under(self, headings: Sequence[str], among: Sequence[int]) -> list[int]:
        return [at for name in headings for at in among if self._heading(at) == name]

    def _heading(self, column: int) -> str:
        return self._plain[column] if column < len(self._plain) else ""

    def _named(self, columns: Sequence[int]) -> str:
        return ", ".join(f"'{self.headings[at] or f'column {at + 1}'}'" for at in columns[:10])

    def _headed(self, name: str) -> int:
        headings = list(map(composed, self.headings.cells))
        name, columns = composed(name), range(len(headings))
        exact = [at for at in columns if headings[at] == name]
        found = exact or [at for at in columns if headings[at].casefold() == name.casefold()]
        if len(found) != 1:
            known = (
                f"Its headings are {self._named(columns)}." if headings else "It has no headings."
            )
            raise InputError(
                f"--label-column '{name}' heads {len(found) or 'no'} columns of {self._path}."
                f"{'' if found else suggestion(name, headings)} {known}"
            )
        return found[0]

    def _file_column(self, among: list[int]) -> int:
        """Ids and row numbers may happen to be file names too, so all surer signs come first."""
        first = self.lines[:FIRST_ROWS]
        found = {at: [self._files.matches(line[at]) for line in first] for at in among}
        matched = [at for at in among if any(found[at])]
        headed = [at for at in among if FILE_HEADING.fullmatch(self._heading(at))]
        ended = [at for at in among if any(has_ending(line[at]) for line in first)]
        unlabelled = [at for at in matched if self._heading(at) not in LABEL_HEADINGS]
        unnumbered = [at for at in unlabelled if self._heading(at) not in ROW_NUMBER_HEADINGS]
        columns = ended or headed or unnumbered or unlabelled
        for preferred in (matched, headed, [at for at in among if _all_differ(found[at])]):
            columns = [at for at in columns if at in preferred] or columns
        if not columns:
            raise _names_no_image(self._path)
        if any(found[at] != found[columns[0]] for at in columns):
            raise InputError(
                f"{self._path} has {len(columns)} columns that could name the images: "
                f"{self._named(columns)}. Head the right one `file`, and no other."
            )
        return columns[0]

    def _label_columns(self, among: list[int]) -> list[int]:
        """One so headed, or the only other one, or one for each class."""
        ignored = {*ROW_NUMBER_HEADINGS, *(named_files.BOOKKEEPING if self._is_export else ())}
        if self._plain:
            among = [at for at in among if not has_ending(self.lines[0][at])]
            worded = [at for at in among if self._heading(at) or self.headings[at]]
            among = [at for at in worded if self._heading(at) not in ignored - {""}] or among
        headed = self._under(LABEL_HEADINGS, among)
        if headed and all(one_to_one([(x[headed[0]], x[at]) for x in self.lines]) for at in headed):
            return headed[:1]
        empty = [at for at in range(len(self._plain)) if not any(x[at] for x in self.lines)]
        if not headed and (unfilled := self._under(LABEL_HEADINGS, empty)):
            raise InputError(
                f"{self._path} has nothing under {self._named(unfilled)}. Fill that in, or name "
                "another column with --label-column."
            )
        if len(among) == 1 and self._plain:
            log.info("The labels in %s are those under %s.", self._path, self._named(among))
        if len(among) == 1 or (self._plain and among and self._are_ticks(among)):
            return among
        columns = headed or among
        if not (self._plain and columns):
            raise InputError(
                f"{self._path} has {len(columns) or 'no'} columns that could hold the labels. Give "
                "it a first row of headings, with `label` above them."
            )
        raise InputError(
            f"{self._path} has {len(columns)} columns that could hold the labels: "
            f"{self._named(columns)}. Name one with --label-column."
        )


def one_to_one(pairs: Sequence[tuple[str, Label]]) -> bool:
    """Whether two columns make the same classes, whatever they call them."""
    distinct = set(pairs)
    return len(distinct) == len(dict(distinct)) == len({second for _, second in distinct})


def _delimiter(file: TableFile, files: NamedFiles) -> str:
    """The one under which most cells of a column name a file."""

    def merit(cells: list[str]) -> tuple[bool, int]:
        found = {path for cell in cells for path in files.matches(cell)[:1]}
        has_endings = any(map(has_ending, cells))
        return bool(found) and has_endings, len(found) + has_endings

    merits = {}
    for delimiter in file.delimiters:
        lines = file.lines(delimiter, FIRST_ROWS)
        if lines and (len(lines[0].cells) > 1 or has_ending(lines[0][0])):
            columns = range(len(lines[0].cells))
            merits[delimiter] = max(merit([line[at] for line in lines]) for at in columns)
    if not any(count for _, count in merits.values()):
        raise _names_no_image(file.path)
    return max(merits, key=merits.__getitem__)


def _is_headings(first: Line, rest: list[Line], files: NamedFiles) -> bool:
    """A first row whose image is missing must not pass for headings."""
    if any(map(has_ending, first.cells)):
        return False
    plain = set(map(_plain, first.cells))
    if plain.intersection(LABEL_HEADINGS) or any(map(FILE_HEADING.fullmatch, plain)):
        return True
    if any(has_ending(cell) for line in rest[:1] for cell in line.cells):
        return True
    recurs = (cell and cell == line[at] for line in rest for at, cell in enumerate(first.cells))
    return not (any(map(files.matches, first.cells)) or first[0].isdecimal() or any(recurs))


def _choices(cell: str) -> list[str]:
    """A tool writes several labels, and sometimes one, as JSON. pandas writes them as Python."""
    value: object = cell
    if cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError, SyntaxError, TypeError):
            value = ast.literal_eval(cell) if cell.startswith("['") else json.loads(cell)
    value = value.get("choices", [] if value else cell) if isinstance(value, dict) else value
    values = value if isinstance(value, list) else [value]
    names = (str(each).strip() for each in values if isinstance(each, str | int | float))
    return [name for name in names if not NO_VALUE.fullmatch(name)]


def _all_differ(found: list[list[Path]]) -> bool:
    return all(found) and len({paths[0] for paths in found}) == len(found)


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _names_no_image(table: Path) -> InputError:
    return InputError(
        f"{table} names none of the images. Give a row for each, with its file name and its label. "
        "In a CSV file, put commas, semicolons or tabs between."
    )
