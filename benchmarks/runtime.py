"""The runtime beside a bare ONNX Runtime loop: the latency it reports, and the memory it adds.

It exits 1 if the latency is over 5% off, or 30 MB are added.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import print_markdown
from PIL import Image

import vitedge

THREADS = 2
RUNS = 12
MAX_APART, MAX_MB = 0.05, 30
# Each shares no code with vitedge, and runs in a process of its own.
BARE = f"""
import os, sys, time
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy, onnxruntime
from PIL import Image
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = {THREADS}
session = onnxruntime.InferenceSession(sys.argv[1] + "/model.onnx", options)
shape = 1, *session.get_inputs()[0].shape[1:]
pixels = numpy.random.default_rng(1).standard_normal(shape, dtype="f")
run = lambda: session.run(None, {{"pixels": pixels}})
"""
BARE_TIMING = f"""{BARE}
import timeit
print(1000 * numpy.median(timeit.repeat(run, number=1, repeat={RUNS + 4})[4:]))
"""
# Loading passes through a higher peak than running does, which would hide what is added.
# It also leaves a varying amount of freed heap resident.
FORGET_PEAK = """
import ctypes
ctypes.CDLL(None).malloc_trim(0)
open('/proc/self/clear_refs', 'w').write('5')
"""
PEAK = "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024 / 1e6)"
BARE_MEMORY = f"""{BARE}
{FORGET_PEAK}
for _ in range(20):
    with Image.open(sys.argv[2]) as image:
        image.load()
    del image
    run()
{PEAK}
"""
OUR_MEMORY = f"""
import sys
sys.dont_write_bytecode = True
sys.path.insert(0, sys.argv[1])
from predict import Predictor
predictor = Predictor(threads={THREADS})
{FORGET_PEAK}
for _ in range(20):
    predictor.predict_file(sys.argv[2])
{PEAK}
"""
PHOTOS = {"VGA": (640, 480), "12 megapixels": (4000, 3000)}


def number_from(program: str, *arguments: Path) -> float:
    return float(subprocess.check_output([sys.executable, "-c", program, *arguments]))


def compare_latency(bundle: Path, rounds: int) -> float:
    """The two take turns, and each round gives one ratio."""
    ratios = []
    for _ in range(rounds):
        [timing] = vitedge.benchmark(bundle, runs=RUNS, threads=THREADS)
        ratios.append(timing.latency_ms.p50 / number_from(BARE_TIMING, bundle))
    low, middle, high = statistics.quantiles(ratios, n=4)
    print(f"Reported latency is {middle:.3f}x the bare loop's (quartiles {low:.3f} to {high:.3f}).")
    return middle


def compare_memory(bundle: Path, folder: Path) -> float:
    rows, added = [], []
    for name, size in PHOTOS.items():
        blotches = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
        Image.fromarray(blotches).resize(size).save(folder / "photo.jpg")
        bare, ours = (
            number_from(program, bundle, folder / "photo.jpg")
            for program in (BARE_MEMORY, OUR_MEMORY)
        )
        added.append(ours - bare)
        rows.append([name, f"{bare:.1f}", f"{ours:.1f}", f"{ours - bare:.1f}"])
    print_markdown(["photo", "bare MB", "Predictor MB", "added MB"], rows)
    return max(added)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="a bundle for the CPU")
    parser.add_argument("--rounds", type=int, default=21)
    given = parser.parse_args()
    ratio = compare_latency(given.bundle, given.rounds)
    with tempfile.TemporaryDirectory() as scratch:
        added = compare_memory(given.bundle, Path(scratch))
    return abs(ratio - 1) > MAX_APART or added >= MAX_MB


if __name__ == "__main__":
    sys.exit(main())
