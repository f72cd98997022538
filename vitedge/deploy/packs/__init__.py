"""What `vitedge pack` writes: the pack for Python, and what the others share."""

import shlex
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel

from vitedge.deploy.artifact import Artifact
from vitedge.deploy.bundle import copy_bundle
from vitedge.deploy.targets import FLOAT_PRECISIONS, Target, find_target
from vitedge.models.card import public_name
from vitedge.runtime.backends.tensorrt_build import NEW_FLAGS, PLAN_FILE, Build, Trtexec
from vitedge.runtime.engines import TENSORRT, USUAL_TENSORRT
from vitedge.runtime.machine import parse_version
from vitedge.runtime.manifest import MODEL_CARD_FILE, SELF_TEST_FOLDER
from vitedge.support.files import write_text
from vitedge.support.messages import InputError

BUILD_SCRIPT = "build_engine.sh"
# The smallest board that a pack is for has room for this.
WORKSPACE_MIB = 1024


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


def tensorrt_target(artifact: Artifact) -> Target:
    """The one that it was made for. A float file for another engine is also built as it is."""
    manifest = artifact.manifest
    if not (manifest.deployment.tensorrt or manifest.precision in FLOAT_PRECISIONS):
        raise InputError(
            f"{artifact.folder} is quantized for {manifest.target}, which TensorRT cannot run. "
            "Make it again with your board as --target, such as jetson-orin-nano."
        )
    return find_target(f"tensorrt@{manifest.deployment.tensorrt or USUAL_TENSORRT}")


def write_build_script(
    artifact: Artifact, target: Target, shape: list[int], in_float32: list[str], folder: Path
) -> str:
    """It has the flags that the Python bundle builds with. Give the versions that it is for.

    The pack has added the layers `in_float32`.
    """
    assert target.tensorrt
    model = artifact.deployable("")
    model = model.altered(deployment=asdict(model.deployment.keeping_in_float32(in_float32)))
    job = replace(
        Build.of(model, ".", "timings.cache", WORKSPACE_MIB, 1),
        onnx=TENSORRT.model_file,
        shape=shape,
    )
    later = [each for each in NEW_FLAGS if parse_version(each) > parse_version(target.tensorrt)]
    lines = {
        _tag_of(version): shlex.join(["trtexec", *Trtexec("", version).building_flags(job)])
        for version in (target.tensorrt, *later)
        if parse_version(version) < (11,) or not model.deployment.leaves_halves_to_builder
    }
    end = None if _tag_of(NEW_FLAGS[-1]) <= max(lines) else _tag_of(NEW_FLAGS[-1])
    versions = f"TensorRT {target.tensorrt} {'to 10' if end else 'or later'}"
    facts = {"lines": sorted(lines.items(), reverse=True), "end": end, "versions": versions}
    render(BUILD_SCRIPT, folder / BUILD_SCRIPT, plan=PLAN_FILE, **facts)
    (folder / BUILD_SCRIPT).chmod(0o755)
    return versions


def _tag_of(version: str) -> int:
    """As trtexec prints it: 8500 for 8.5.0, and 100300 for 10.3.0."""
    major, minor, *_ = (*parse_version(version), 0)
    return major * (10_000 if major > 9 else 1000) + minor * 100


def distinct(labels: list[str]) -> list[str]:
    """`labels` are as a pack's file can hold them."""
    if twins := [label for label, count in Counter(labels).items() if count > 1]:
        raise InputError(
            f"The pack's labels cannot tell two classes apart, as both would be '{twins[0]}'. "
            "Rename one with `vitedge export --labels`."
        )
    return labels


def render(template: str, destination: Path, **facts: Any) -> None:
    templates = Environment(
        loader=PackageLoader("vitedge.deploy.packs"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    text = templates.get_template(template).render(**facts)
    destination.write_text(text, encoding="utf-8", newline="\n")
