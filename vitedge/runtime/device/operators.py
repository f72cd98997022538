"""Where a model's time goes on a CPU, by operator, from its engine's profiler."""

from __future__ import annotations

import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Iterator

import numpy as np

from ..deployable import CPU_ENGINE, OPENVINO, Deployable
from ..manifest import INPUT_NAME

RUNS = 9
# The many small nodes of token reduction are reported as one operator.
CHOOSING_TOKENS, TOKEN_SCOPE = "choosing tokens", ".tokens/"


def time_by_operator(engine: str, model: Deployable, threads: int | None) -> dict[str, float]:
    """Milliseconds, largest first: each node's median, summed. It is empty for other engines."""
    profile = {CPU_ENGINE: _profile_onnxruntime, OPENVINO: _profile_openvino}.get(engine)
    if not profile:
        return {}
    samples = defaultdict(list)
    pixels = np.random.default_rng(0).standard_normal(model.input_shape(1), np.float32)
    for node, operator, milliseconds in profile(model, threads, pixels):
        samples[node, CHOOSING_TOKENS if TOKEN_SCOPE in node else operator].append(milliseconds)
    totals: dict[str, float] = defaultdict(float)
    for (_, operator), times in samples.items():
        totals[operator] += statistics.median(times)
    return {name: totals[name] for name in sorted(totals, key=lambda name: -totals[name])}


def _profile_onnxruntime(
    model: Deployable, threads: int | None, pixels: np.ndarray
) -> Iterator[tuple[str, str, float]]:
    from ..backends.onnxruntime_backend import open_session, session_options

    with tempfile.TemporaryDirectory() as scratch:
        options = session_options(threads, model.deployment.for_gpu, model.deployment.full_range)
        options.enable_profiling, options.profile_file_prefix = True, f"{scratch}/profile"
        session = open_session(model.file, options)
        for _ in range(RUNS):
            session.run(None, {INPUT_NAME: pixels})
        events = json.loads(Path(session.end_profiling()).read_bytes())
    for event in events:
        # The time of a Scan is that of the nodes within it.
        if event["name"].endswith("_kernel_time") and event["args"]["op_name"] != "Scan":
            yield event["name"], event["args"]["op_name"], event["dur"] / 1000


def _profile_openvino(
    model: Deployable, threads: int | None, pixels: np.ndarray
) -> Iterator[tuple[str, str, float]]:
    from ..backends.openvino_backend import OpenVino

    request = OpenVino().compile(model, threads, 1, profiled=True).create_infer_request()
    for _ in range(RUNS):
        request.infer([pixels])
    # Its counters are means over all runs so far.
    for node in request.profiling_info:
        if seconds := node.real_time.total_seconds():
            yield node.node_name, node.node_type, 1000 * seconds
