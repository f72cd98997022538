"""The columns of a label table that say which side of the split each image is on."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vitedge.data.side_names import TEST, TRAIN, VAL, name_a_split, side_name, side_of, words_of
from vitedge.data.table_files import Line
from vitedge.support.errors import InputError

ASKING = {"is", "in", "for", "use", "used", "flag"}
YES, NO = re.compile(r"1(\.0*)?|true|t|yes|y|x", re.I), re.compile(r"0(\.0*)?|false|f|no|n|", re.I)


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
