"""The pack for C++: a CMake project, a graph that takes bytes, and a self-test of its answers."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from vitedge.data.synthetic import pictures
from vitedge.deploy.artifact import Artifact, Manifest
from vitedge.deploy.packs import Packed, distinct, render, tensorrt_target, write_build_script
from vitedge.deploy.packs.graphs import (
    bundle_outputs,
    has_novelty,
    reject_blanks,
    require_same_answers,
    save_packed,
    take_bytes,
)
from vitedge.models.graphs.files import read_graph
from vitedge.runtime.backends.onnxruntime_backend import CpuSession, overflow_switches
from vitedge.runtime.decoding import DEFAULT_THRESHOLD
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.machine import parse_version
from vitedge.runtime.manifest import SELF_TEST_FOLDER
from vitedge.runtime.self_test import (
    IMAGE,
    LOGITS,
    NOVELTIES,
    NOVELTY_TOLERANCE,
    STORED_TYPE,
    TOLERANCES,
    tested,
)
from vitedge.support.messages import InputError, printable

SOURCES = Path(__file__).with_name("templates") / "cpp"
SETTINGS_VERSION = 2
# A resize may round otherwise there, and that alone moves the outputs by a few percent.
LEAST_TOLERANCE = 0.1
# The first that takes uint8, and that has the calls of our C++.
OLDEST_TENSORRT = (8, 5)


def pack_for_cpp(artifact: Artifact, folder: Path) -> Packed:
    manifest = artifact.manifest
    if manifest.preprocessing.tile:
        raise InputError(f"{artifact.folder} runs on tiles, which only --for python does.")
    target = tensorrt_target(artifact) if manifest.deployment.tensorrt else None
    if target and parse_version(target.tensorrt or "") < OLDEST_TENSORRT:
        raise InputError(
            f"{artifact.folder} is made for TensorRT {target.tensorrt}, and the C++ needs 8.5 or "
            "later. Use --for deepstream, or make it again for another --target."
        )
    framing, model = manifest.preprocessing, read_graph(artifact.model_file)
    grid = [side.dim_value for side in model.graph.output[0].type.tensor_type.shape.dim[2:]]
    in_float32 = reject_blanks(model, manifest)
    take_bytes(model, framing)
    file = save_packed(model, artifact, folder, manifest.labels, framing)
    count = _write_self_test(artifact, file, framing, folder / SELF_TEST_FOLDER)
    shutil.copytree(SOURCES, folder, dirs_exist_ok=True)
    labels = "".join(f"{label}\n" for label in distinct(list(map(printable, manifest.labels))))
    (folder / "labels.txt").write_text(labels, encoding="utf-8", newline="\n")
    own = {"self_test_images": count, "grid": grid or [1, 1]}
    settings = json.dumps(_settings(manifest, framing) | own, indent=1)
    (folder / "settings.json").write_text(settings, encoding="utf-8")
    if target:
        target.check_graph(file)
        versions = write_build_script(artifact, target, [1, *framing.size, 3], in_float32, folder)
    render("cpp_readme.md", folder / "README.md", tensorrt=target and versions)
    return Packed(framing.interpolation, "Its README.md says how to build it.")


def _settings(manifest: Manifest, framing: Preprocessing) -> dict[str, Any]:
    """For OpenCV's reader of JSON, which has no null and no booleans."""
    made, gate = manifest.deployment, manifest.gate
    return {
        "format_version": SETTINGS_VERSION,
        "size": framing.size,
        "resize": framing.resize,
        "mode": framing.mode,
        "filter": framing.interpolation,
        "bits": framing.bits or 0,
        "floor_crop": int(framing.floor_crop),
        "padding": framing.padding,
        "bar_margin": framing.letterbox.margin if framing.mode == "contain" else "floor",
        "floors_side": int(framing.mode == "contain" and framing.letterbox.side == "floor"),
        "pads_first": int(framing.pads_first),
        "roi": framing.roi or (0, 0, 1, 1),
        "output_kind": manifest.output_kind,
        "thresholds": manifest.thresholds or [DEFAULT_THRESHOLD],
        "ok_index": gate.index if gate else -1,
        "ok_threshold": gate.threshold if gate else 0.0,
        "rejects_unknown": int(has_novelty(manifest)),
        "novelty_tolerance": NOVELTY_TOLERANCE,
        "session_switches": " ".join(overflow_switches(made.for_gpu, made.full_range)),
        "self_test_tolerance": max(TOLERANCES[manifest.precision], LEAST_TOLERANCE),
    }


def _write_self_test(artifact: Artifact, packed: Path, framing: Preprocessing, folder: Path) -> int:
    """Its answers are those of the bundle's own graph, which the packed one is checked against."""
    made, drawn = artifact.manifest.deployment, pictures(framing)
    own, ours = CpuSession.of(artifact.model_file, made), CpuSession.of(packed, made)
    answers = [bundle_outputs(own, artifact.manifest, framing.apply(each)) for each in drawn]
    expected = np.stack([values for values, _ in answers])
    levels = (np.asarray(framing.framed(framing.region(each, "A picture"))) for each in drawn)
    found = np.concatenate([tested(ours.outputs(each[None])) for each in levels])
    require_same_answers(found, expected, artifact)
    folder.mkdir()
    for number, (picture, outputs) in enumerate(zip(drawn, expected, strict=True)):
        picture.save(folder / IMAGE.format(number))
        outputs.astype(STORED_TYPE).tofile(folder / LOGITS.format(number))
    if has_novelty(artifact.manifest):
        np.array([novelty for _, novelty in answers], STORED_TYPE).tofile(folder / NOVELTIES)
    return len(drawn)
