"""Checking an argument against its annotation, so that a wrong type is named at the door."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from vitedge.support.errors import InputError

WORDS: dict[Any, str] = {
    str: "text",
    Path: "a path",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    Mapping: "a dictionary",
    Callable: "a function",
    Sequence: "a list",
    tuple: "a pair",
    Iterable: "a DataLoader",
}


ALSO: dict[Any, Any] = {str: str | Path, Path: os.PathLike}


def check_type(name: str, value: object, annotation: Any) -> None:
    if not _fits(value, annotation):
        kinds = (
            get_origin(each) or each for each in _alternatives(annotation) if each is not NoneType
        )
        wanted = [WORDS.get(kind) or f"a {kind.__name__}" for kind in kinds]
        wanted = [each for each in wanted if each != "text" or "a path" not in wanted]
        found = (
            repr(value)
            if isinstance(value, str | numbers.Number | None)
            else f"of the type {type(value).__name__}"
        )
        raise InputError(f"`{name}` is {found[:80]}. Give {' or '.join(wanted)}.")


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _fits(value: Any, annotation: Any) -> bool:
    return any(_fits_one(value, each) for each in _alternatives(annotation))


def _fits_one(value: Any, annotation: Any) -> bool:
    """NumPy's numbers will do, and any collection for a list."""
    kind, inner = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (Sequence, tuple):
        if isinstance(value, str | Path):  # one name stands for a list of one
            return kind is Sequence and _fits(str(value), inner[0])
        if isinstance(value, Mapping | bytes) or not isinstance(value, Iterable):
            return False
        if not isinstance(value, Sized):
            return kind is Sequence
        return all(_fits(each, inner[0]) for each in value) and (
            kind is Sequence or len(value) == 2
        )
    if kind in (int, float, bool):
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        return isinstance(value, numbers.Real if kind is float else numbers.Integral)
    return kind is Any or isinstance(value, ALSO.get(kind, kind))
