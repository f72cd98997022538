"""What was packed, and the pack for Python."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from vitedge.export.artifact import Artifact
from vitedge.export.bundle_files import copy_bundle
from vitedge.models.card import public_name
from vitedge.pipeline.run_entries import MODEL_CARD_FILE
from vitedge.runtime.manifest import SELF_TEST_FOLDER
from vitedge.support.files import write_text


class Pack(BaseModel):
    """`filter` is the one that it resizes with."""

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
    copy_bundle(artifact.folder, folder, with_checkpoint=False)
    if (card := artifact.folder / MODEL_CARD_FILE).is_file():
        # Earlier releases wrote the model's whole path there.
        name, text = artifact.manifest.source.name, card.read_text(encoding="utf-8")
        write_text(folder / MODEL_CARD_FILE, text.replace(name, public_name(name)))
    own_filter = artifact.manifest.preprocessing.interpolation
    argument = "--self-test" if (folder / SELF_TEST_FOLDER).exists() else "IMAGE"
    return Packed(own_filter, f"On the device, run `python predict.py {argument}` in it.")
