"""A CSV or JSON file as lines of cells, however it was saved, and what names a side of a split."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, Self

from vitedge.data import named_files
from vitedge.runtime.inputs.files import INPUT_SUFFIXES
from vitedge.support.files import read_text
from vitedge.support.messages import InputError, first_line

TRAIN, VAL, TEST, UNLABELLED = "train", "val", "test", "unlabelled"
# Of two names for one side, the earlier is taken.
WORDS = {
    TRAIN: (
        "train training trainval trn treino entrenamiento entrainement trainingsdaten 训练 训练集"
    ),
    VAL: "val valid validation validate validating dev eval evaluation holdout heldout 验证 验证集",
    TEST: "test testing tst teste prueba testdaten 测试 测试集",
    UNLABELLED: "pred predict prediction predictions unlabeled unlabelled inference",
}
SIDES = {word: side for side, words in WORDS.items() for word in words.split()}
# They say only that a folder holds images.
HOLDERS = (
    *("images", "image", "imgs", "img", "photos", "pictures", "pics", "frames", "clips", "videos"),
    *("data", "dataset", "files"),
)
FILLERS = (*HOLDERS, "set", "split", "dir", "folder", "samples", "list", "labels", "label")
JOINED = re.compile(rf"\b({'|'.join(SIDES)})({'|'.join(FILLERS)})\b")
CSV_SUFFIXES, JSON_SUFFIXES = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json")
LIST_SUFFIX = ".txt"
TABLE_SUFFIXES = CSV_SUFFIXES + JSON_SUFFIXES
MAX_TABLE_BYTES = 200_000_000
DELIMITERS = ",;\t"
# These rows show the delimiter, and which column names the files.
FIRST_ROWS = 100
LISTED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, INPUT_SUFFIXES))}))[\s,;]+(.*)", re.I)
ASKING = {"is", "in", "for", "use", "used", "flag"}
YES, NO = re.compile(r"1(\.0*)?|true|t|yes|y|x", re.I), re.compile(r"0(\.0*)?|false|f|no|n|", re.I)


@dataclass(frozen=True)
class SideName:
    """`rest` are its words that say something else, as in `seg_train` or `test tube`."""

    word: str
    rest: tuple[str, ...]
    is_bare: bool

    @property
    def side(self) -> str:
        return SIDES[self.word]


def words_of(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", name).lower()
    return JOINED.sub(r"\1 \2", re.sub(r"\b(hold|held) out\b", r"\1out", spaced)).split()


def side_name(name: str) -> SideName | None:
    words = words_of(name)
    found = sorted((word for word in words if word in SIDES), key=list(SIDES).index)
    sides = {SIDES[word] for word in found}
    if len(sides) != 1 and sides != {TRAIN, VAL}:
        return None
    rest = tuple(word for word in words if word not in (*found, *FILLERS))
    return SideName(found[0], rest, name.strip().lower() == found[0])


def side_of(name: str) -> str | None:
    """For a name that is known to be a side's, whatever else it says."""
    return found.side if (found := side_name(name)) else None


def name_a_split(names: Iterable[str]) -> bool:
    sides = set(map(side_of, names))
    return None not in sides and TRAIN in sides and len(sides) > 1


def sides_among(paths: Collection[Path]) -> dict[str, Path]:
    """Of the folders or the tables in one folder, that for each side.

    A name with other words in it counts only beside another side, as it may be a class's.
    """
    named = {path: side_name(path.stem if path.is_file() else path.name) for path in paths}
    names = {path: name for path, name in named.items() if name}
    is_split = name_a_split(name.word for name in names.values()) and len(names) == len(paths)

    def counts(name: SideName) -> bool:
        has_twin = any(x.rest == name.rest and x.side != name.side for x in names.values())
        return not name.rest or has_twin or is_split

    def rank(path: Path) -> tuple[bool, bool, int]:
        return bool(names[path].rest), not names[path].is_bare, list(SIDES).index(names[path].word)

    found: dict[str, Path] = {}
    for side in WORDS:
        own = sorted((x for x in names if names[x].side == side and counts(names[x])), key=rank)
        if own[1:] and rank(own[0]) == rank(own[1]) and side in (TRAIN, VAL):
            raise InputError(
                f"{own[0]} and {own[1]} could be two parts of the {side} side, or two different "
                f"data sets or classes. Put all of that side under the one name `{side}`, or "
                "give --data only what is meant."
            )
        found |= {side: own[0]} if own else {}
    return found


@dataclass(frozen=True)
class Line:
    """`place` is for messages, such as "line 3"."""

    place: str
    cells: list[str]

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class TableFile:
    """In JSON, the keys make the first line."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_json = path, path.suffix.lower() in JSON_SUFFIXES
        self._text = re.sub(r'\A"?sep=."?(?=[\r\n])', "", read_text(path, MAX_TABLE_BYTES))
        self._records = self._json_lines() if self.is_json else None
        if path.suffix.lower() == LIST_SUFFIX:
            self._records = self._listed_lines()

    @property
    def delimiters(self) -> str:
        return DELIMITERS if self._records is None else DELIMITERS[:1]

    def lines(self, delimiter: str, most: int | None = None) -> list[Line]:
        if self._records is not None:
            return self._records[:most]
        text = io.StringIO(self._text, newline="")
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)

        def filled() -> Iterator[Line]:
            before = 0
            for cells in reader:
                if any(stripped := [*map(str.strip, cells)]):
                    yield Line(f"line {before + 1}", stripped)
                before = reader.line_num

        try:
            return list(dropwhile(_is_title, islice(filled(), most)))
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {reader.line_num} is not valid CSV ({error}). Look for a stray "
                "quote."
            ) from error

    def _listed_lines(self) -> list[Line]:
        """A path on each line, and perhaps a label after it. The path may have spaces."""
        lines = enumerate(map(str.strip, re.split(r"\r\n?|\n", self._text)), start=1)
        parted = ((at, LISTED.fullmatch(line), line) for at, line in lines if line)
        return [
            Line(f"line {at}", [*filter(None, found.groups())] if found else [line])
            for at, found, line in parted
        ]

    def _json_lines(self) -> list[Line]:
        records = {}
        for place, record in self._json_records():
            if not isinstance(record, dict):
                raise InputError(
                    f"{self.path}, {place} is no JSON object. Give one for each image, such as "
                    '{"file_name": "1.jpg", "label": "ok"}.'
                )
            if not named_files.is_task(record):
                records[place] = [record]
                continue
            try:
                records[place] = named_files.flattened(record)
            except (AttributeError, KeyError, TypeError) as error:
                raise InputError(
                    f"{self.path}, {place} is not as Label Studio writes a task. Export it again."
                ) from error
        keys = list({key: None for some in records.values() for each in some for key in each})
        lines = (
            Line(place, [_as_cell(record.get(key)) for key in keys])
            for place, some in records.items()
            for record in some
        )
        return [Line("the keys", keys), *lines]

    def _json_records(self) -> Iterable[tuple[str, Any]]:
        if self._text.lstrip().startswith("["):
            entries = self._parsed(self._text, 0)
            return ((f"entry {number}", each) for number, each in enumerate(entries, start=1))
        lines = enumerate(re.split(r"\r\n?|\n", self._text))
        return ((f"line {at + 1}", self._parsed(line, at)) for at, line in lines if line.strip())

    def _parsed(self, text: str, lines_before: int) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            line = lines_before + getattr(error, "lineno", 1)
            cause = getattr(error, "msg", first_line(error))
            raise InputError(
                f"{self.path}, line {line} is not valid JSON ({cause}). Give a list of objects, or "
                "one object on each line."
            ) from error


def is_table(path: Path) -> bool:
    """A JSON file that holds no list is more likely settings, or our own results."""
    suffix = path.suffix.lower()
    if suffix == LIST_SUFFIX:
        return path.is_file() and bool((name := side_name(path.stem)) and not name.rest)
    # Excel marks an open file with another, whose name starts with ~$.
    if suffix not in TABLE_SUFFIXES or path.name.startswith("~$") or not path.is_file():
        return False
    if suffix != ".json":
        return True
    with path.open("rb") as file:
        return bool(re.match(rb"[\s\0\xef\xbb\xbf\xfe\xff]*\[[\s\0]*\{", file.read(200)))


def _as_cell(value: object) -> str:
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _is_title(line: Line) -> bool:
    first, *others = filter(None, line.cells)
    return not others and bool(line[0]) and not first.lower().endswith(INPUT_SUFFIXES)


@dataclass(frozen=True)
class SplitColumns:
    """Either one column has the `names` of sides, or each of `flags` ticks the images of one."""

    names: int | None
    flags: Mapping[int, str]

    @classmethod
    def find(
        cls,
        table: Path,
        headings: Line,
        lines: Sequence[Line],
        among: Sequence[int],
        has_labels: bool,
    ) -> Self:
        """Unless the table `has_labels` elsewhere, those are also `among` these columns."""
        cells = {at: {line[at] for line in lines} for at in among}
        headed = [at for at in among if _heads_a_split(headings[at])]
        named = [at for at in among if name_a_split(cells[at] - {""}) and (has_labels or among[1:])]
        ticks = [at for at in among if all(YES.fullmatch(x) or NO.fullmatch(x) for x in cells[at])]
        flags = {at: side for at in ticks if (side := _flagged_side(headings[at]))}
        if not has_labels and len(ticks) == len(among):  # a column for each class, such as `train`
            flags = {at: flags[at] for at in flags if ASKING.intersection(words_of(headings[at]))}
        if not has_labels and len(flags) == len(among):
            flags = {}
        for at in (at for at in flags if "valid" in words_of(headings[at])):
            if len(lines) / 2 < sum(bool(YES.fullmatch(line[at])) for line in lines) < len(lines):
                raise InputError(
                    f"In {table}, '{headings[at]}' ticks most rows. It could mark the validation "
                    "images, or the rows that are usable. Head it `is_val`, or else remove the "
                    "other rows and that column."
                )
        return cls(next(iter([at for at in headed if at in named] or named or headed), None), flags)

    @property
    def columns(self) -> list[int]:
        return [*self.flags, *([] if self.names is None else [self.names])]

    def side(self, line: Line, where: str) -> str:
        """Empty if the table is not split."""
        if self.names is not None:
            if not (side := side_of(line[self.names])):
                raise InputError(
                    f"{where} has '{line[self.names]}' in the column that splits it. Give train, "
                    "val or test in every row, or rename that column."
                )
            return side
        ticked = {side for at, side in self.flags.items() if YES.fullmatch(line[at])}
        unflagged = [side for side in (TRAIN, VAL, TEST) if side not in self.flags.values()]
        if len(ticked) > 1 or not (ticked or unflagged):
            raise InputError(f"{where} is on {len(ticked) or 'no'} sides of the split. Tick one.")
        return next(iter(ticked or unflagged)) if self.flags else ""


def _heads_a_split(heading: str) -> bool:
    words = words_of(heading)
    rest = [word for word in words if word not in ("data", "dataset")]
    names_sides = name_a_split(word for word in words if word not in ("or", "split"))
    return names_sides or rest in (["split"], ["set"], ["subset"], ["partition"])


def _flagged_side(heading: str) -> str | None:
    name = side_name(re.sub(r"^is", "is ", heading, flags=re.I))
    is_flag = name and ASKING.issuperset(name.rest) and name.side in (TRAIN, VAL, TEST)
    return name.side if name and is_flag else None
