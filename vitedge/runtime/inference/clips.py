"""Classifying a clip: frame by frame, and then as a whole."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np

from ..errors import InputError
from ..inputs.prefetch import prefetch
from ..inputs.video import Frame, frames
from ..output_kinds import ONE_CLASS_KINDS, class_logits
from .predictions import decode
from .stages import Outputs, Prepared, Stages

MAX_STRIDE, MAX_SMOOTHED = 1_000_000, 10_000


def check_sampling(stride: int, smooth: int = 1) -> None:
    for flag, count, most in (("stride", stride, MAX_STRIDE), ("smooth", smooth, MAX_SMOOTHED)):
        if not 1 <= count <= most:
            raise InputError(f"--{flag} is {count}. Give 1 to {most:,} frames.")


def classify_clip(
    path: Path, stages: Stages, run: Callable[[Prepared], Outputs], stride: int, smooth: int
) -> Iterator[dict[str, Any]]:
    """A record for each frame, from the mean probabilities of the last `smooth`; then the clip's.

    A frame passes only if it also does alone, or its neighbours would hide a defect. A clip passes
    only if all of those frames do. Of several labels, or of an embedding, it is the outputs
    themselves that are averaged. A frame has its own novelty, and the clip their mean.
    """
    model = stages.model
    has_one_class = model.output_kind in ONE_CLASS_KINDS
    # Sums of probabilities are kept as logarithms, which then serve as logits.
    add: np.ufunc = np.logaddexp if has_one_class else np.add

    def prepare(frame: Frame) -> tuple[int, float | None, Prepared]:
        return frame.number, frame.seconds, stages.prepare(frame.image(), str(path))

    def answer(summed: np.ndarray, count: int, frame: Outputs) -> dict[str, Any]:
        return decode(model, replace(frame, logits=summed if has_one_class else summed / count))

    recent: deque[np.ndarray] = deque(maxlen=smooth)
    started, total, count, all_passed = time.perf_counter(), np.array(add.identity), 0, True
    novelties = 0.0
    for number, seconds, prepared in prefetch(prepare, frames(path, stride)):
        found = run(prepared)
        outputs, novelties = found.logits.astype(np.float64), novelties + (found.novelty or 0)
        recent.append(_log_softmax(class_logits(outputs)) if has_one_class else outputs)
        total, count = add(total, recent[-1]), count + 1
        said = answer(add.reduce(np.stack(recent)), len(recent), found)
        said["passed"] = said["passed"] and decode(model, found)["passed"]
        all_passed = all_passed and said["passed"]
        yield {**said, "frame": number, "seconds": seconds}
    fps = count / (time.perf_counter() - started)
    whole = answer(
        total, count, Outputs(total, novelties / count if model.rejects_unknown else None)
    )
    yield {**whole, "passed": all_passed, "frames": count, "fps": fps}


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return np.asarray(logits - np.logaddexp.reduce(logits))
