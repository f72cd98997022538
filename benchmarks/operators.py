"""Where each ONNX file's time goes, by operator, from ONNX Runtime's profiler."""

import argparse
import json
import statistics
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from common import print_markdown

from vitedge.runtime.engine import open_session, session_options
from vitedge.runtime.manifest import INPUT_NAME

RUNS = 30
SMALLEST_SHARE = 0.01


def milliseconds_by_operator(file: Path, threads: int) -> Counter[str]:
    """Each node's median, summed. The many small nodes that choose tokens count as one."""
    with tempfile.TemporaryDirectory() as scratch:
        options = session_options(threads)
        options.enable_profiling, options.profile_file_prefix = True, f"{scratch}/profile"
        session = open_session(file, options)
        shape = (1, *session.get_inputs()[0].shape[1:])
        pixels = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        for _ in range(RUNS):
            session.run(None, {INPUT_NAME: pixels})
        events = json.loads(Path(session.end_profiling()).read_bytes())
    samples = defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            kind = "choosing tokens" if ".tokens/" in event["name"] else event["args"]["op_name"]
            samples[kind, event["name"]].append(event["dur"] / 1000)
    totals = Counter()
    for (kind, _), times in samples.items():
        totals[kind] += statistics.median(times)
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="MODEL.onnx")
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    for file in given.files:
        times = milliseconds_by_operator(file, given.threads)
        total = times.total()
        large = [item for item in times.most_common() if item[1] >= SMALLEST_SHARE * total]
        large.append(("the rest", total - sum(time for _, time in large)))
        print(f"\n{file}: {total:.1f} ms\n")
        rows = [[kind, f"{time:.2f}", f"{time / total:.1%}"] for kind, time in large]
        print_markdown(["operator", "ms", "share"], rows)


if __name__ == "__main__":
    main()
