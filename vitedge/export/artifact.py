"""A written bundle, as the code that scores and times it sees it. No torch is needed."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from vitedge.models.card import Card
from vitedge.runtime.deployable import Deployable, Deployment, self_test_files
from vitedge.runtime.gate import Gate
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
    """`gate` is for the answers of both stages. The manifest's own is for the last one alone."""

    threshold: float
    gate: Gate | None = None


class Manifest(Card):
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

    @property
    def deployed_gate(self) -> Gate | None:
        return self.cascade.gate if self.cascade else self.gate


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
        model = Deployable(name, self.model_file, self.sha256, *settings, tests, made.deployed_gate)
        return replace(
            model,
            output_kind=made.output_kind,
            thresholds=made.thresholds,
            rejects_unknown=made.familiar is not None,
        )

    def with_filter(self, name: str) -> "Artifact":
        """The same files, given images that were resized another way. It fails its self-test."""
        preprocessing = replace(self.manifest.preprocessing, interpolation=name)
        manifest = self.manifest.model_copy(update={"preprocessing": preprocessing})
        return replace(self, manifest=manifest, quick=self.quick and self.quick.with_filter(name))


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
