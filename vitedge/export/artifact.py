"""A written bundle, as the code that scores and times it sees it. No torch is needed."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from vitedge.models.card import Card
from vitedge.runtime.deployable import Deployable, Deployment, self_test_files
from vitedge.runtime.inference.drift import Familiar
from vitedge.runtime.manifest import (
    MANIFEST_FILE,
    MODEL_FILE,
    model_bytes,
    quick_bundle,
    read_manifest,
    verified_model,
)
from vitedge.support.errors import InputError


class CascadeRecord(BaseModel):
    threshold: float


class Manifest(Card):
    """`image_size` is the width and height of the images that it was made with, if all had one."""

    target: str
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


@dataclass(frozen=True)
class Artifact:
    """With a `quick` stage it is a cascade, and the rest describes its last stage."""

    folder: Path
    model_file: Path
    manifest: Manifest
    quick: "Artifact | None" = None

    @property
    def sha256(self) -> str:
        return self.manifest.hashes[MODEL_FILE]

    @property
    def size_mb(self) -> float:
        return model_bytes(self.model_file) / 1e6 + (self.quick.size_mb if self.quick else 0)

    def hash_of(self, file: Path) -> str:
        return self.manifest.hashes[file.relative_to(self.folder).as_posix()]

    def deployable(self, name: str, with_self_test: bool) -> Deployable:
        """Without any quick stage, which is a model of its own."""
        made = self.manifest
        tests = self_test_files(self.folder, made.hashes) if with_self_test else {}
        settings = made.precision, made.preprocessing, made.deployment
        model = Deployable(name, self.model_file, self.sha256, *settings, tests, made.gate)
        return replace(
            model,
            output_kind=made.output_kind,
            thresholds=made.thresholds,
            rejects_unknown=made.familiar is not None,
        )

    def reading(self, **changes: Any) -> "Artifact":
        """The same files, with those changes to their preprocessing. It may fail its self-test."""
        changed = self.altered(preprocessing=replace(self.manifest.preprocessing, **changes))
        return replace(changed, quick=self.quick and self.quick.reading(**changes))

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
    quick = open_artifact(quick_bundle(bundle, record)) if manifest.cascade else None
    return Artifact(bundle, verified_model(bundle, record), manifest, quick)
