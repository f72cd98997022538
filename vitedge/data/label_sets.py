"""Telling a table of several labels for each image from one of classes with a stray row."""

from collections.abc import Sequence

SEPARATORS = ";", "|", ",", " "
# With fewer rows of several labels, they are more likely slips.
MIN_ROWS, MIN_SHARE = 3, 0.05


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
        if joined and is_certain and (separator != " " or any(alone & each for each in joined)):
            return separator
        if separator != " " and 2 * sum(each <= alone for each in joined) > len(joined):
            return separator
    return ""


def split_labels(listed: list[str], separator: str) -> list[str]:
    parts = (part for cell in listed for part in (cell.split(separator) if separator else [cell]))
    return [part.strip() for part in parts if part.strip()]


def shows_several_labels(rows: Sequence[list[str]]) -> bool:
    return sum(len(row) > 1 for row in rows) >= max(MIN_ROWS, MIN_SHARE * len(rows))
