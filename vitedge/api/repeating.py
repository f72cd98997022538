"""The command line that repeats a call of the API."""

import inspect
import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vitedge.errors import printable

COMMANDS = {"export_model": "export"}
REPEATED = {"baselines": "baseline", "recipe": "recipe"}


def command_line(function: Callable[..., object], given: Mapping[str, Any]) -> str:
    """`given` holds its arguments by name. Those at their defaults are left out."""
    model, *options = inspect.signature(function).parameters.values()
    words = ["vitedge", COMMANDS.get(function.__name__, function.__name__), str(given[model.name])]
    remark = ""
    for option in options:
        name, value = option.name, given[option.name]
        if isinstance(value, Mapping):
            words += [f"--{name}", f"{name}.yaml"]
            remark = f"  # {name}.yaml holds {json.dumps(dict(value), default=str)}"
        elif _words(name, value) != _words(name, option.default):
            words += _words(name, value)
    return printable(shlex.join(words) + remark)


def _words(name: str, value: Any) -> list[str]:
    flag = "--" + REPEATED.get(name, name).replace("_", "-")
    if value is None or value is True:
        return []
    if value is False:
        return [f"--no-{name}"]
    values: Sequence[Any] = [value] if isinstance(value, str | Path) else _listed(value)
    if name in REPEATED:
        return [word for each in values or ["none"] for word in (flag, str(each))]
    return [flag, ("x" if name == "size" else ",").join(map(str, values))]


def _listed(value: Any) -> list[Any]:
    return list(value) if hasattr(value, "__len__") else [value]
