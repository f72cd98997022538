"""What the public functions do with their arguments before anything else."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import fields
from pathlib import Path
from typing import Any, overload

from vitedge.api.options import ModelOptions, PathLike
from vitedge.models.framing import Framing
from vitedge.models.spec import ModelSpec
from vitedge.support.constraints import Constraints
from vitedge.targets import Target
from vitedge.targets.harness import Harness, open_harness


@overload
def as_path(given: PathLike) -> Path: ...
@overload
def as_path(given: None) -> None: ...
def as_path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given).expanduser()


def model_spec(model: PathLike, options: ModelOptions) -> ModelSpec:
    framing = Framing(options["roi"], options["resize"], options["mean"], options["std"])
    return ModelSpec(str(model), as_path(options["weights"]), as_path(options["labels"]), framing)


def constraints_of(options: Mapping[str, Any]) -> Constraints:
    return Constraints(**{each.name: options.get(each.name) for each in fields(Constraints)})


def harness_for(
    target: Target, options: Mapping[str, Any], allow_accuracy_only: bool = False
) -> AbstractContextManager[Harness]:
    where = options["threads"], options["device"], options["device_python"]
    return open_harness(target, *where, allow_accuracy_only)
