"""A written bundle, as the code that scores and times it sees it. No torch is needed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vitedge.errors import InputError
from vitedge.models.card import Card
from vitedge.runtime.manifest import MANIFEST_FILE, MODEL_FILE, read_manifest, verified_file


class Manifest(Card):
    target: str
    precision: str
    parameters: int
    gmacs: float
    gmacs_exported: float
    checks: dict[str, int | float | None]
    hashes: dict[str, str]
    recipe: dict[str, Any]


@dataclass(frozen=True)
class Artifact:
    folder: Path
    model_file: Path
    manifest: Manifest

    @property
    def sha256(self) -> str:
        return self.manifest.hashes[MODEL_FILE]


def open_artifact(bundle: Path) -> Artifact:
    record = read_manifest(bundle)
    try:
        manifest = Manifest.model_validate(record)
    except ValidationError as error:
        raise InputError(
            f"{bundle / MANIFEST_FILE} has no usable `{error.errors()[0]['loc'][0]}`. "
            "Copy or make the bundle again."
        ) from error
    return Artifact(bundle, verified_file(bundle, record, MODEL_FILE), manifest)
