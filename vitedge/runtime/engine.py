"""Running an ONNX file on the CPU. Scoring, timing and deployment share these settings."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import onnxruntime

INPUT_NAME = "pixels"
OUTPUT_NAME = "logits"
ENGINE_NAME = f"ONNX Runtime {onnxruntime.__version__}"


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def session_options(threads: int | None) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or available_cores()
    options.log_severity_level = 3
    # Workers that spin on after a run would steal cores from decoding and from the next model.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def open_session(
    model: Path | bytes, options: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    source = model if isinstance(model, bytes) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


class Engine:
    """A loaded model: float32 NCHW pixels in, logits out."""

    def __init__(self, model: Path | bytes, threads: int | None = None) -> None:
        self._session = open_session(model, session_options(threads))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        logits: np.ndarray = self._session.run([OUTPUT_NAME], {INPUT_NAME: pixels})[0]
        return logits

    def sample_input(self, batch_size: int) -> np.ndarray:
        """Seeded noise of the right shape. No graph's work depends on the pixels' values."""
        shape = (batch_size, *self._session.get_inputs()[0].shape[1:])
        return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
