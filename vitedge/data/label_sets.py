"""Telling a table of several labels for each image from one of classes with a stray row."""

import re
from collections.abc import Sequence

SEPARATORS = ";", "|", ",", " "
# With fewer rows of several labels, they are more likely slips.
MIN_ROWS, MIN_SHARE = 3, 0.05
TICKS = {"0": False, "1": True, "false": False, "true": True}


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
