"""The pack for DeepStream's nvinfer, which only scales a whole frame, and reads only chances."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.special import softmax

from vitedge.data.synthetic import pictures
from vitedge.deploy.artifact import Artifact, Manifest
from vitedge.deploy.packs import Packed, distinct, render, tensorrt_target, write_build_script
from vitedge.deploy.packs.graphs import (
    PROBABILITIES,
    Window,
    bundle_outputs,
    give_class_maps,
    give_probabilities,
    has_novelty,
    reject_blanks,
    require_same_answers,
    save_packed,
    take_levels,
)
from vitedge.models.graphs.files import read_graph
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.backends.tensorrt_build import PLAN_FILE
from vitedge.runtime.decoding import class_logits, is_known
from vitedge.runtime.inputs.preprocessing import DEEPSTREAM, LINEAR, Preprocessing, resize_weights
from vitedge.runtime.manifest import NOVELTY_NAME
from vitedge.support.defaults import FRAME_SIZE
from vitedge.support.messages import InputError, log, printable

REJECTED, UNKNOWN = "rejected", "unknown"
NETWORK_MODES = {"fp32": 0, "bf16": 0, "int8": 1}
HALF_MODE = 2
MAX_SIDE = 8192


def pack_for_deepstream(
    artifact: Artifact, folder: Path, frame_size: tuple[int, int] | None
) -> Packed:
    """`frame_size` is the camera's width and height."""
    manifest = artifact.manifest
    if "deepstream" not in manifest.task.supports:
        raise InputError(
            f"nvinfer gives each frame one class, or a mask, and the output of {artifact.folder} "
            f"is '{manifest.output_kind}'. Use --for cpp or --for python."
        )
    target, framing = tensorrt_target(artifact), manifest.preprocessing
    if framing.pads_first:
        raise InputError(
            f"{artifact.folder} pads each image before it resizes it, which nvinfer cannot. Use "
            "--for cpp, or make it again with --resize pad."
        )
    segments = manifest.task.is_dense
    if segments and (
        framing.roi or framing.tile or framing.mode != "squash" or framing.resize != framing.size
    ):
        raise InputError(
            f"nvinfer lays a mask over the whole frame, and {artifact.folder} reads only parts of "
            "it, or pads it. Use --for python."
        )
    frame_size = _frame_size(manifest, frame_size)
    window = window_for(framing, frame_size)
    model, labels = read_graph(artifact.model_file), _labels(manifest)
    in_float32 = reject_blanks(model, manifest)
    take_levels(model, framing, window)
    in_float32 += (give_class_maps if segments else give_probabilities)(model, manifest)
    whole = replace(framing, size=window.size, resize=window.size, mode="squash", roi=None)
    file = save_packed(model, artifact, folder, labels, replace(whole, interpolation=DEEPSTREAM))
    target.check_graph(file)
    _verify(artifact, file, window)
    (folder / "labels.txt").write_text(";".join(labels) + "\n", encoding="utf-8", newline="\n")
    mode = NETWORK_MODES.get(manifest.precision, HALF_MODE)
    facts = {"size": window.size, "mode": mode, "plan": PLAN_FILE, "output": PROBABILITIES}
    facts |= {"segments": segments}
    render("nvinfer.txt", folder / "nvinfer.txt", takes_crops=not frame_size, **facts)
    versions = write_build_script(artifact, target, [1, 3, *window.size], in_float32, folder)
    render(
        "deepstream_readme.md",
        folder / "README.md",
        versions=versions,
        segments=segments,
        frame_size=frame_size,
        graph_resizes=not _nvinfer_resizes(framing),
        labels=labels,
        good=labels[manifest.gate.index] if manifest.gate else None,
        unknown=has_novelty(manifest),
    )
    next_step = "DeepStream itself has never run it. See its README.md."
    return Packed(framing.interpolation, next_step, _warnings(manifest, labels))


def _frame_size(manifest: Manifest, given: tuple[int, int] | None) -> tuple[int, int] | None:
    """Only a model that squashes whole frames can do without the camera's own."""
    framing = manifest.preprocessing
    squashes = framing.mode == "squash" and not framing.roi
    if given or (squashes and _nvinfer_resizes(framing)):
        return given
    if squashes and manifest.image_size:
        log.info("It is made for frames of %d x %d px, as its images were.", *manifest.image_size)
        return manifest.image_size
    # A frame that is scaled on the way gives the same picture, but its blur may move a threshold.
    if squashes and not (manifest.gate or has_novelty(manifest)):
        log.info("It is made for frames of %d x %d px, unless you give --frame-size.", *FRAME_SIZE)
        return FRAME_SIZE
    what = {"cover": "crops", "contain": "pads", "squash": "smooths"}[framing.mode]
    raise InputError(
        f"This model {'reads a region of' if framing.roi else what} each image, and nvinfer "
        f"cannot. Its accuracy{' and its threshold' * bool(manifest.gate)} would not hold. The "
        "graph can, if it is given the camera's --frame-size WIDTH HEIGHT."
    )


def _nvinfer_resizes(framing: Preprocessing) -> bool:
    return framing.interpolation in (DEEPSTREAM, LINEAR)


def window_for(framing: Preprocessing, frame_size: tuple[int, int] | None) -> Window:
    """The graph takes the whole frame, and resizes it just as the bundle does.

    If that has nvinfer's filter, nvinfer scales the frame so that the region gets its size.
    """
    # Each of these arrays is a pair: across, and then down.
    frame, wanted = np.array(frame_size or framing.resize[::-1]), np.array(framing.size[::-1])
    left, top, right, bottom = box = framing.region_box(_pair(frame), "--frame-size")
    resized = np.array(framing.resized_width_height(region := (right - left, bottom - top)))
    scale = resized / region
    taken = np.maximum((frame * scale).round(), resized) if _nvinfer_resizes(framing) else frame
    if taken.max() > MAX_SIDE:
        raise InputError(
            f"nvinfer would have to give the graph frames of {taken.max():.0f} px. Crop the frames "
            "ahead of it, and make the model for those crops."
        )
    margins, kept = np.array([*map(framing.margin, resized, wanted)]), np.minimum(resized, wanted)
    before, skipped = (-margins).clip(0), margins.clip(0)
    size, padding = _pair(taken[::-1]), _pair(before) + _pair(wanted - kept - before)
    if _nvinfer_resizes(framing):
        start = np.minimum((scale * (left, top)).round(), taken - resized) + skipped
        return Window(size, _pair(start) + _pair(start + kept), padding)
    both = resize_weights(region, _pair(resized), framing.interpolation)
    across, down = (
        None if len(weights) == new == count else weights[:, first : first + count].copy()
        for weights, new, first, count in zip(both, resized, skipped, kept, strict=True)
    )
    return Window(size, box, padding, across, down)


def _pair(values: np.ndarray) -> tuple[int, int]:
    return int(values[0]), int(values[1])


def _labels(manifest: Manifest) -> list[str]:
    """Its file parts them with semicolons, and has no way to quote one."""
    labels = distinct([printable(label).replace(";", ",") for label in manifest.labels])
    for extra in [REJECTED] * bool(manifest.gate) + [UNKNOWN] * has_novelty(manifest):
        while extra in labels:
            extra += " image"
        labels.append(extra)
    return labels


def _warnings(manifest: Manifest, labels: list[str]) -> list[str]:
    warnings = []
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
    found, expected, decoder = [], [], artifact.deployable("").decoder
    for picture in pictures(framing):
        frame = picture.resize(window.size[::-1])
        seen = Image.new("RGB", framing.size[::-1], framing.padding)
        seen.paste(frame.crop(window.box), window.padding[:2])
        pixels = as_it_is.apply(seen) if _nvinfer_resizes(framing) else framing.apply(frame)
        logits, novelty = bundle_outputs(own, artifact.manifest, pixels)
        chances = softmax(
            _enlarged(logits, framing) if logits.ndim > 1 else class_logits(logits), 0
        )
        passes, _, may_pass = decoder.judge({decoder.output: logits})
        overruling = [may_pass and not passes] * bool(decoder.gate)
        overruling += [not is_known({NOVELTY_NAME: novelty})] * has_novelty(artifact.manifest)
        for is_overruled in overruling:
            chances = np.append(chances * (not is_overruled), is_overruled)
        expected.append(chances)
        found.append(ours.run_one(np.asarray(frame, np.float32).transpose(2, 0, 1).copy()))
    require_same_answers(np.stack(found), np.stack(expected), artifact)


def _enlarged(logits: np.ndarray, framing: Preprocessing) -> np.ndarray:
    across, down = resize_weights((logits.shape[2], logits.shape[1]), framing.size[::-1], LINEAR)
    return np.asarray(down.T @ logits @ across)
