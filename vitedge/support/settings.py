"""Reading the YAML files that users write, and the presets that ship with vitedge."""

import re
import reprlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from vitedge.support.files import read_text
from vitedge.support.messages import InputError, first_line, suggestion

# A recipe that prunes ViT-Huge's MLPs by half lists 82,000 units, in 0.6 MB.
MAX_FILE_BYTES, MAX_VALUES, MAX_DEPTH = 10_000_000, 1_000_000, 32
REMEDIES = {
    "string_type": " Put quotes around it.",
    "list_type": " Put it in square brackets.",
    "tuple_type": " Put it in square brackets.",
}


class Settings(BaseModel):
    """Something that a user writes: unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


Parsed = TypeVar("Parsed", bound=Settings)


def presets(kind: str) -> dict[str, Path]:
    """The shipped `recipes` or `calibration` files, by name."""
    package = Path(__file__).parents[1]
    # A wheel holds the folders inside the package; a checkout holds them beside it.
    folder = package / "presets" / kind if (package / "presets").is_dir() else package.parent / kind
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_file(kind: str, name: str, relative_to: Path = Path()) -> Path:
    """A preset by name, or else a file by path."""
    shipped = presets(kind)
    if name in shipped:
        return shipped[name]
    for path in (relative_to / name, Path(name)):
        if path.is_file():
            return path
    raise InputError(
        f"'{name}' is neither a file nor one of the {kind} presets.{suggestion(name, shipped)} "
        f"Give a YAML file, or one of: {', '.join(shipped)}."
    )


class _Loader(yaml.SafeLoader):
    """It keeps to the limits, and refuses a repeated key, of which PyYAML would take the last."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth, self._values, self._sizes = 0, 0, dict[int, int]()

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        before, is_alias = self._values, self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise OverflowError(f"is nested over {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias counts for all that it repeats, and one within its own anchor has no end.
        self._values += self._sizes.get(id(node), MAX_VALUES) if is_alias else 1
        self._sizes[id(node)] = self._values - before
        if self._values > MAX_VALUES:
            raise OverflowError(f"holds over {MAX_VALUES:,} values")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is repeated", key.start_mark)
            seen.add(key.value)
            # Every key is a name. YAML would take the classes 1, 007 and `no` for other things.
            key.tag = key.tag if key.value == "<<" else "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


# YAML 1.1, which PyYAML follows, takes 1e-3 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(read_text(path, MAX_FILE_BYTES), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{path}{line} is not valid YAML: {error.problem}. Mend that line; indent with spaces."
        ) from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except ValueError as error:
        raise InputError(
            f"{path} is not valid YAML: {first_line(error)}. Put quotes around text."
        ) from error
    except OverflowError as error:
        raise InputError(f"{path} {error}. Is it the right file?") from error


def parse(kind: type[Parsed], values: Any, where: str) -> Parsed:
    """Validate `values`, turning the first fault into one plain message."""
    known = ", ".join(kind.model_fields)
    if not isinstance(values, dict):
        raise InputError(f"{where}: expected `key: value` settings. The keys are: {known}.")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the misspelling is the cause. Of the forms
        # that a setting may take, the one that was meant is that which got furthest.
        fault = min(error.errors(), key=lambda f: (f["type"] != "extra_forbidden", -len(f["loc"])))
        key = str(fault["loc"][0]) if fault["loc"] else ""
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            hint = suggestion(key, kind.model_fields)
            message = f"unknown key '{key}'.{hint} The keys are: {known}."
            if len(fault["loc"]) > 1:
                message = f"'{key}' has an unknown key '{fault['loc'][-1]}'. Mend or remove it."
        elif fault["type"] == "missing":
            message = f"'{'.'.join(map(str, fault['loc']))}' is missing. Add it."
        elif key:
            given = reprlib.repr(fault["input"])
            verb = "holds" if isinstance(values.get(key), dict) and fault["loc"][1:] else "is"
            message = f"'{key}' {verb} {given}: {reason[0].lower()}{reason[1:]}."
            message += REMEDIES.get(fault["type"], "")
        else:
            message = f"{reason}."
        raise InputError(f"{where}: {message}") from error
