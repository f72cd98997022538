"""The user's labelled images and constraints, and where training keeps its files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vitedge.data.folders import ImageFile
from vitedge.outputs.metrics import TOP_1, Metric
from vitedge.support.constraints import Constraints


@dataclass(frozen=True)
class Workspace:
    """`curves` is for the user. `scratch` holds checkpoints."""

    curves: Path
    scratch: Path

    def within(self, name: str) -> "Workspace":
        """For one of several models that are trained in a run."""
        return Workspace(self.curves / name, self.scratch / f"recipe-{name}")


@dataclass(frozen=True)
class Task:
    """None of these images scores, and nothing may learn those for `validation`.

    Without a `workspace` nothing is kept, and nothing resumes.
    """

    labelled: Sequence[ImageFile] = ()
    constraints: Constraints = field(default_factory=Constraints)
    workspace: Workspace | None = None
    metric: Metric = TOP_1
    validation: Sequence[ImageFile] = ()
