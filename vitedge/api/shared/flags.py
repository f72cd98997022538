"""How the groups in `options.py` become keyword arguments, and a command that repeats a call."""

import inspect
import json
import math
import numbers
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args, get_type_hints

from vitedge.support.errors import InputError, printable
from vitedge.support.types import check_type

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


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


def flags_of(function: Callable[..., object]) -> dict[str, tuple[Any, Flag]]:
    """The type and flag of each option in a function's `**options: Unpack[...]`."""
    [group] = get_args(function.__annotations__["options"])
    hints = get_type_hints(group, include_extras=True)
    return {name: get_args(hint) for name, hint in hints.items()}


def with_parameters(function: Callable[..., object], parameters: Sequence[Parameter]) -> Signature:
    """Its signature, with `parameters` in the place of `**options`."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    return signature.replace(parameters=[*named, *parameters])


def takes_options(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make each option an ordinary keyword argument. The function is then given all of them."""
    flags = flags_of(function)
    parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=flag.default, annotation=kind)
        for name, (kind, flag) in flags.items()
    ]
    signature = with_parameters(function, parameters)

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
