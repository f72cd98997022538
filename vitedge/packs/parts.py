"""What the packs for C++ and for DeepStream share."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vitedge.export.artifact import Artifact
from vitedge.runtime.backends.tensorrt_build import PLAN_FILE, Build
from vitedge.runtime.backends.trtexec import Trtexec
from vitedge.runtime.manifest import MODEL_FILE
from vitedge.support.errors import InputError
from vitedge.targets import USUAL_TENSORRT, Target, find_target
from vitedge.targets.target import FLOAT_PRECISIONS

BUILD_SCRIPT = "build_engine.sh"
# The smallest board that a pack is for has room for this.
WORKSPACE_MIB = 1024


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
    """Give its trtexec line, which has the flags that the Python bundle builds with.

    The pack has added the layers `in_float32`.
    """
    assert target.tensorrt
    model = artifact.deployable("", with_self_test=False)
    model = replace(model, deployment=model.deployment.keeping_in_float32(in_float32))
    job = Build.of(model, ".", "timings.cache", WORKSPACE_MIB, 1)
    flags = Trtexec("trtexec", target.tensorrt).building_flags(
        replace(job, onnx=MODEL_FILE, shape=shape)
    )
    line = shlex.join(["trtexec", *flags])
    render(BUILD_SCRIPT, folder / BUILD_SCRIPT, line=line, version=target.tensorrt, plan=PLAN_FILE)
    (folder / BUILD_SCRIPT).chmod(0o755)
    return line


def render(template: str, destination: Path, **facts: Any) -> None:
    templates = Environment(
        loader=PackageLoader("vitedge.packs"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    text = templates.get_template(template).render(**facts)
    destination.write_text(text, encoding="utf-8", newline="\n")
