"""What was packed, and the pack for Python."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from vitedge.export.artifact import Artifact
from vitedge.models.checkpoint import CHECKPOINT_FOLDER
from vitedge.runtime.manifest import SELF_TEST_FOLDER, read_manifest, verified_file
from vitedge.support.files import UNFINISHED


class Pack(BaseModel):
    """`filter` is the one that it resizes with. `warnings` name what it does not carry."""

    kind: str
    bundle: str
    folder: str
    size_mb: float
    filter: str
    next_step: str
    warnings: list[str]


@dataclass(frozen=True)
class Packed:
    """What a writer has to say of its pack."""

    filter: str
    next_step: str
    warnings: list[str] = field(default_factory=list)


def pack_for_python(artifact: Artifact, folder: Path) -> Packed:
    manifest = read_manifest(artifact.folder)
    for name in manifest["hashes"]:
        if CHECKPOINT_FOLDER not in Path(name).parts:
            verified_file(artifact.folder, manifest, name)
    unwanted = shutil.ignore_patterns(CHECKPOINT_FOLDER, "__pycache__", f"{UNFINISHED}*")
    shutil.copytree(artifact.folder, folder, ignore=unwanted, dirs_exist_ok=True)
    own_filter = artifact.manifest.preprocessing.interpolation
    argument = "--self-test" if (folder / SELF_TEST_FOLDER).exists() else "IMAGE"
    return Packed(own_filter, f"On the device, run `python predict.py {argument}` in it.")
