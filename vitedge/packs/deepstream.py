"""The pack for DeepStream's nvinfer, which only scales a whole frame, and reads only chances."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.special import expit, softmax

from vitedge.export.artifact import Artifact, Manifest
from vitedge.export.self_test import pictures
from vitedge.packs.contents import Packed
from vitedge.packs.graphs import (
    PROBABILITIES,
    Window,
    give_probabilities,
    load_graph,
    require_same_answers,
    save_packed,
    take_levels,
)
from vitedge.packs.parts import cascade_warnings, render, tensorrt_target, write_build_script
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.backends.tensorrt_build import PLAN_FILE
from vitedge.runtime.inference.stages import Outputs
from vitedge.runtime.inputs.opencv_filters import DEEPSTREAM
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.output_kinds import class_logits
from vitedge.support.errors import InputError, printable

UNKNOWN = "unknown"
NETWORK_MODES = {"fp32": 0, "bf16": 0, "int8": 1}
HALF_MODE = 2
MAX_SIDE = 8192


def pack_for_deepstream(
    artifact: Artifact, folder: Path, frame_size: tuple[int, int] | None
) -> Packed:
    """`frame_size` is the camera's width and height."""
    manifest = artifact.manifest
    if not manifest.output.gives_one_class:
        raise InputError(
            f"nvinfer gives each frame one class, and the output of {artifact.folder} is "
            f"'{manifest.output_kind}'. Use --for cpp or --for python."
        )
    target, framing = tensorrt_target(artifact), manifest.preprocessing
    window, model, labels = window_for(framing, frame_size), load_graph(artifact), _labels(manifest)
    take_levels(model, framing, window)
    give_probabilities(model, manifest)
    whole = replace(framing, size=window.size, resize=window.size, mode="squash", roi=None)
    file = save_packed(model, artifact, folder, labels, replace(whole, interpolation=DEEPSTREAM))
    target.check_graph(file)
    _verify(artifact, file, window)
    (folder / "labels.txt").write_text(";".join(labels) + "\n", encoding="utf-8", newline="\n")
    mode = NETWORK_MODES.get(manifest.precision, HALF_MODE)
    facts = {"size": window.size, "mode": mode, "plan": PLAN_FILE, "output": PROBABILITIES}
    render("nvinfer.txt", folder / "nvinfer.txt", **facts)
    line = write_build_script(artifact, target, [1, 3, *window.size], folder)
    warnings = cascade_warnings(artifact) + _warnings(manifest, labels, frame_size)
    told = {"line": line, "frame_size": frame_size, "unknown": manifest.familiar and labels[-1]}
    render("deepstream_readme.md", folder / "README.md", **told)
    return Packed(DEEPSTREAM, "DeepStream itself has never run it. See its README.md.", warnings)


def window_for(framing: Preprocessing, frame_size: tuple[int, int] | None) -> Window:
    """nvinfer scales the frame so that the region gets its size. The graph then cuts it out."""
    if not frame_size and (framing.roi or framing.mode == "contain"):
        raise InputError(
            f"This model {'reads a region of' if framing.roi else 'pads'} each image, and nvinfer "
            "cannot. The graph can, if it is given the camera's --frame-size WIDTH HEIGHT."
        )
    # Each of these arrays is a pair: across, and then down.
    frame, wanted = np.array(frame_size or framing.resize[::-1]), np.array(framing.size[::-1])
    left, top, right, bottom = framing.region_box(_pair(frame), "--frame-size")
    resized = np.array(framing.resized_width_height((right - left, bottom - top)))
    scale = resized / (right - left, bottom - top)
    scaled = np.maximum((frame * scale).round(), resized)
    if scaled.max() > MAX_SIDE:
        raise InputError(
            f"For so small a region, nvinfer would have to scale each frame to {scaled.max():.0f} "
            "px. Crop the frames ahead of it, and make the model for those crops."
        )
    margins, kept = np.array([*map(framing.margin, resized, wanted)]), np.minimum(resized, wanted)
    start = np.minimum((scale * (left, top)).round(), scaled - resized) + margins.clip(0)
    before = (-margins).clip(0)
    box, padding = _pair(start) + _pair(start + kept), _pair(before) + _pair(wanted - kept - before)
    return Window(_pair(scaled[::-1]), box, padding)


def _pair(values: np.ndarray) -> tuple[int, int]:
    return int(values[0]), int(values[1])


def _labels(manifest: Manifest) -> list[str]:
    """Its file parts them with semicolons, and has no way to quote one."""
    labels = [printable(label).replace(";", ",") for label in manifest.labels]
    unknown = UNKNOWN if UNKNOWN not in labels else f"{UNKNOWN} image"
    return labels + [unknown] * bool(manifest.familiar)


def _warnings(
    manifest: Manifest, labels: list[str], frame_size: tuple[int, int] | None
) -> list[str]:
    warnings = []
    if not frame_size and manifest.preprocessing.mode == "cover":
        warnings.append(
            "This model keeps an image's shape and crops it, and nvinfer will squash each frame "
            "instead. Give the camera's --frame-size WIDTH HEIGHT, and the graph crops it rightly."
        )
    if gate := manifest.gate:
        warnings.append(
            "nvinfer gives the likeliest class, and does not pass or reject. To keep the escape "
            f"rate, pass a part only if the chance of '{gate.ok_class}', which is at index "
            f"{gate.index} of the output tensor, is above {expit(gate.threshold):.9g}."
        )
    if changed := [old for old, new in zip(manifest.labels, labels, strict=False) if old != new]:
        warnings.append(f"nvinfer's labels cannot hold all of '{changed[0]}'. See labels.txt.")
    if not manifest.deployment.tensorrt:
        warnings.append(
            f"This bundle is for {manifest.target}, so it is built as it is, by TensorRT 10 or "
            "later. It will be faster if you make it with your board as --target."
        )
    return warnings


def _verify(artifact: Artifact, packed: Path, window: Window) -> None:
    framing, made = artifact.manifest.preprocessing, artifact.manifest.deployment
    own, ours = CpuSession.of(artifact.model_file, made), CpuSession.of(packed, made)
    as_it_is = replace(framing, resize=framing.size, mode="squash", roi=None)
    found, expected = [], []
    for picture in pictures(framing):
        frame = picture.resize(window.size[::-1])
        seen = Image.new("RGB", framing.size[::-1], framing.padding)
        seen.paste(frame.crop(window.box), window.padding[:2])
        logits, *novelty = own.outputs(as_it_is.apply(seen)[None])
        chances = softmax(class_logits(logits[0]))
        if novelty:
            is_known = bool(Outputs(logits, novelty[0].item()).known)
            chances = np.append(chances * is_known, not is_known)
        expected.append(chances)
        found.append(ours.run_one(np.asarray(frame, np.float32).transpose(2, 0, 1).copy()))
    require_same_answers(np.stack(found), np.stack(expected), artifact)
