"""What a model is to be made with and for, and where training keeps its files."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from vitedge.data.folders import ImageFile
from vitedge.data.roles import hold_out_to_select
from vitedge.deploy.targets import CPU_TARGET, Target
from vitedge.support.constraints import Constraints
from vitedge.tasks.metrics import TOP_1, Metric


@dataclass(frozen=True)
class Workspace:
    """`curves` is for the user. `scratch` holds checkpoints."""

    curves: Path
    scratch: Path


@dataclass(frozen=True)
class Problem:
    """All that a model is made with. No image here scores, so no pass can read one that does.

    Any of `images` may calibrate or teach, `labelled` ones by their labels too. Nothing may learn
    those for `validation`. Without a `workspace` nothing is kept, and nothing resumes.
    """

    images: Sequence[ImageFile] = ()
    target: Target = field(default_factory=lambda: CPU_TARGET)
    labelled: Sequence[ImageFile] = ()
    constraints: Constraints = field(default_factory=Constraints)
    metric: Metric = TOP_1
    validation: Sequence[ImageFile] = ()
    workspace: Workspace | None = None

    def within(self, name: str) -> Self:
        """For one of several models that are trained in a run."""
        if not (own := self.workspace):
            return self
        return replace(self, workspace=Workspace(own.curves / name, own.scratch / f"recipe-{name}"))

    def to_stop_early(self) -> tuple[Sequence[ImageFile], list[ImageFile]]:
        """The labelled images to train on, and others that tell when to stop."""
        if self.validation:
            return self.labelled, [*self.validation]
        return hold_out_to_select(self.labelled)
