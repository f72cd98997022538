"""The user's labelled images and demands, and where training keeps its files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vitedge.data.folders import ImageFile
from vitedge.demands import Demands


@dataclass(frozen=True)
class Workspace:
    """`curves` is for the user. `scratch` holds checkpoints and what the teacher said."""

    curves: Path
    scratch: Path


@dataclass(frozen=True)
class Task:
    """None of `labelled` scores. Without a `workspace` nothing is kept, and nothing resumes."""

    labelled: Sequence[ImageFile] = ()
    demands: Demands = field(default_factory=Demands)
    workspace: Workspace | None = None
