"""The schema of what `vitedge compare` gives."""

from pathlib import Path

from pydantic import BaseModel, Field

from vitedge.measure.results import Budget, Text, Variant
from vitedge.outputs.figures import Interval
from vitedge.targets.conditions import Conditions
from vitedge.version import __version__

FORMAT_VERSION = 2


class Change(BaseModel):
    """An image that the two models give different classes, or that only one of them passes.

    `file` opens it even where its name is not UTF-8, and is not stored.
    """

    path: Text
    truth: str | None
    old: str
    new: str
    old_score: float
    new_score: float
    old_passed: bool | None = None
    new_passed: bool | None = None
    file: Path | None = Field(None, exclude=True, repr=False)


class ClassChange(BaseModel):
    """Percentages. `lost` and `gained` count right answers."""

    label: str
    images: int
    old_recall: float
    new_recall: float
    drop: float
    drop_ci: Interval
    lost: int
    gained: int


class Comparison(BaseModel):
    """NEW against OLD on the same images. Without labels, `drop` is null and `classes` is empty.

    `changed` has the right answers that were lost, then those gained, and then the rest.
    """

    format_version: int = FORMAT_VERSION
    vitedge_version: str = __version__
    verdict: str
    drop: float | None
    drop_ci: Interval | None
    agreement: float
    agreement_ci: Interval
    speedup: float | None
    speedup_ci: Interval | None
    budget: Budget
    images: int
    old: Variant
    new: Variant
    classes: list[ClassChange]
    changed: list[Change]
    conditions: Conditions
    warnings: list[Text]
    command: str
