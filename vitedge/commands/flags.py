"""How options become keyword arguments, are checked, and are spelled in a command."""

import inspect
import json
import math
import numbers
import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

from vitedge.support.messages import InputError, printable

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
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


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


@dataclass(frozen=True)
class Flag:
    """A default of True gives a `--no-` flag. One that is repeated for a list has its `each`.

    `typed` is what the command line reads, where that is not the argument's own type, and `parse`
    makes the argument of that. A count runs from 1 to its `most`. One that `is_switch` may also be
    given with `--no-`.
    """

    metavar: str
    help: str
    default: Any = None
    typed: Any = None
    parse: Callable[[str, str], object] | None = None
    each: str | None = None
    most: float | None = None
    only_in_python: bool = False
    is_switch: bool = False

    def spelled(self, name: str) -> str:
        return f"--{'no-' if self.default is True else ''}{self.each or name}".replace("_", "-")

    def check(self, name: str, count: Any) -> None:
        if self.most and count is not None and not 1 <= count <= self.most:
            wanted = "1 or more" if self.most == math.inf else f"1 to {self.most:,}"
            raise InputError(f"{self.spelled(name)} is {count}. Give {wanted}.")

    def words(self, name: str, value: Any) -> list[str]:
        if value is None or isinstance(value, bool):
            return [self.spelled(name)] if value is not None and value != self.default else []
        is_list = hasattr(value, "__len__") and not isinstance(value, str)
        texts = [str(each) for each in (value if is_list else [value])]
        if self.each:
            return [word for text in texts or ["none"] for word in (self.spelled(name), text)]
        return [self.spelled(name), ("x" if name == "size" else ",").join(texts)]


def flags_in(group: Any) -> dict[str, tuple[Any, Flag]]:
    """The type and flag of each of its options."""
    return {name: get_args(x) for name, x in get_type_hints(group, include_extras=True).items()}


def flags_of(function: Callable[..., object]) -> dict[str, tuple[Any, Flag]]:
    """Those of its `**options: Unpack[...]`."""
    return flags_in(*get_args(function.__annotations__["options"]))


def takes_options(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make each option an ordinary keyword argument. The function is then given all of them."""
    flags = flags_of(function)
    parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=flag.default, annotation=kind)
        for name, (kind, flag) in flags.items()
    ]
    *named, _ = inspect.signature(function).parameters.values()
    signature = inspect.signature(function).replace(parameters=[*named, *parameters])

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            bound.arguments[name] = value = Path(value) if isinstance(value, os.PathLike) else value
            check_type(name, value, signature.parameters[name].annotation)
        for name, (_, flag) in flags.items():
            flag.check(name, bound.arguments[name])
        return function(*bound.args, **bound.kwargs)

    vars(call)["__signature__"] = signature
    return call


def command_line(
    command: str, function: Callable[..., object], model: object, given: Mapping[str, Any]
) -> str:
    """`given` holds the other arguments by name. Those at their defaults are left out.

    What only Python can give stands as its type, in angle brackets.
    """
    models = [str(_in_words(each)) for each in (model if isinstance(model, list) else [model])]
    flags, words, remarks = flags_of(function), ["vitedge", command, *models], []
    for name, value in given.items():
        flag = flags[name][1] if name in flags else Flag("", "")
        if name == "training" and isinstance(value, Mapping):
            words += [f"--{name}", f"{name}.yaml"]
            remarks.append(f"{name}.yaml holds {json.dumps(dict(value), default=str)}")
        elif (own := flag.words(name, _in_words(value, name))) != flag.words(name, flag.default):
            words += own
    if any(word.startswith("<") and word.endswith(">") for word in words):
        remarks.append("it ran from Python, with objects for the words in <>")
    return printable(shlex.join(words) + "".join(f"  # {remark}" for remark in remarks))


def _in_words(value: Any, name: str = "") -> Any:
    if value is None or isinstance(value, str | Path | numbers.Number):
        return value
    if callable(value) or name in ("", "data", "calibration", "weights", "labels"):
        return f"<{getattr(value, '__name__', type(value).__name__).strip('<>')}>"
    return value
