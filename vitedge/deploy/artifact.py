"""A written bundle, as the code that scores and times it sees it. No torch is needed."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from vitedge.models.card import Card
from vitedge.runtime.deployable import RUN_KEYS, Deployable, Deployment
from vitedge.runtime.drift import Familiar
from vitedge.runtime.manifest import (
    MANIFEST_FILE,
    inner_bundles,
    model_bytes,
    model_files,
    read_manifest,
    verified_file,
)
from vitedge.support.messages import InputError


class CascadeRecord(BaseModel):
    threshold: float


class Manifest(Card):
    """`image_size` is the width and height of the images that it was made with, if all had one.

    `usual_size` is their median's, which takes so many `tiles`. Of painted defects of each size, an
    anomaly model has found the percentage `synthetic_recall`.
    """

    target: str
    model_file: str
    outputs: list[str]
    decoder: str
    precision: str
    parameters: int
    gmacs: float
    gmacs_exported: float
    checks: dict[str, int | float | None]
    hashes: dict[str, str]
    recipe: dict[str, Any]
    deployment: Deployment = Deployment()
    cascade: CascadeRecord | None = None
    familiar: Familiar | None = None
    image_size: tuple[int, int] | None = None
    usual_size: tuple[int, int] | None = None
    tiles: int = 1
    synthetic_recall: dict[int, float] = Field(default_factory=dict)


@dataclass(frozen=True)
class Artifact:
    """`inner` are the bundles within it, whose models run before its own."""

    folder: Path
    manifest: Manifest
    inner: tuple["Artifact", ...] = ()

    @property
    def parts(self) -> tuple["Artifact", ...]:
        """In the order in which they run."""
        return *self.inner, self

    @property
    def composition(self) -> str | None:
        """What it is called, if it is more than a single model."""
        return "cascade" if self.manifest.cascade else None

    @property
    def model_file(self) -> Path:
        return self.folder / self.manifest.model_file

    @property
    def sha256(self) -> str:
        return self.manifest.hashes[self.manifest.model_file]

    @property
    def size_mb(self) -> float:
        return sum(model_bytes(part.model_file) for part in self.parts) / 1e6

    def deployable(self, name: str) -> Deployable:
        manifest = self.manifest.model_dump(mode="json", include=RUN_KEYS)
        files = {each: self.folder / each for each in model_files(manifest)}
        inner = [each.deployable(f"the {each.folder.name} stage of {name}") for each in self.inner]
        return Deployable(name, manifest, files, inner)

    def reading(self, **changes: Any) -> "Artifact":
        """The same files, with those changes to their preprocessing. It may fail its self-test."""
        changed = self.altered(preprocessing=replace(self.manifest.preprocessing, **changes))
        return replace(changed, inner=tuple(each.reading(**changes) for each in self.inner))

    def altered(self, **facts: Any) -> "Artifact":
        """Only in memory."""
        return replace(self, manifest=self.manifest.model_copy(update=facts))


def open_artifact(bundle: Path) -> Artifact:
    record = read_manifest(bundle)
    try:
        manifest = Manifest.model_validate(record)
    except ValidationError as error:
        raise InputError(
            f"{bundle / MANIFEST_FILE} has no usable `{error.errors()[0]['loc'][0]}`. "
            "Copy or make the bundle again."
        ) from error
    for name in model_files(record):
        verified_file(bundle, record, name)
    return Artifact(bundle, manifest, tuple(map(open_artifact, inner_bundles(bundle, record))))
