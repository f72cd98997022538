"""Time and memory at ten times the images, and whether decoding keeps a fast model waiting.

The model is tiny, so that the handling of the images shows. It exits 1 if a goal is missed.
"""

import os
import sys
import time
from collections.abc import Callable, Iterable
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from common import THREADS, Cost, alone, data_options, print_markdown, report_goals
from PIL import Image

import vitedge
from vitedge.deploy.artifact import open_artifact
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.inputs.files import find_inputs
from vitedge.runtime.machine import prefetch

MODEL, SIDE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k", 64
USUAL, TIMES = 1500, 10
MAX_GROWTH, MIN_PACE = 1.25, 0.8
CLIP_SIZE, CLIP_FRAMES = (1280, 720), 600


def write_crops(photos: list[Path], count: int, folder: Path) -> None:
    """Each is different, and they are not split, so that near copies must be looked for."""
    random = np.random.default_rng(0)
    for number, photo in enumerate(islice(cycle(photos), count)):
        (folder / photo.parent.name).mkdir(parents=True, exist_ok=True)
        with Image.open(photo) as image:
            left, top = random.integers(min(image.size) // 4, size=2)
            crop = image.crop((left, top, left + 0.75 * image.width, top + 0.75 * image.height))
            crop.save(folder / photo.parent.name / f"{number}.jpg", quality=90)


def job(command: str, folder: Path) -> None:
    data, probe, small = folder / "data", folder / "probe", folder / "small"
    if command == "finetune":
        vitedge.finetune(MODEL, data, probe, mode="probe", size=SIDE, threads=THREADS)
    elif command == "compress":
        vitedge.compress(probe, data, small, baselines=["none"], threads=THREADS)
    else:
        vitedge.evaluate(small, data, threads=THREADS)


def costs_at(count: int, photos: list[Path], folder: Path) -> dict[str, Cost]:
    write_crops(photos, count, folder / "data")
    costs = {}
    # A few seconds are soon lost to other work, so the shortest command is tried thrice.
    for command, tries in (("finetune", 1), ("compress", 1), ("evaluate", 3)):
        found = []
        for attempt in range(tries):
            os.environ["VITEDGE_CACHE"] = str(folder / f"cache-{command}-{attempt}")
            found.append(alone(job, command, folder)[1])
        costs[command] = min(found, key=lambda cost: cost.seconds)
    return costs


def per_second(work: Callable[[], Iterable]) -> float:
    """The best of three."""
    rates = []
    for _ in range(3):
        started = time.perf_counter()
        rates.append(sum(1 for _ in work()) / (time.perf_counter() - started))
    return max(rates)


def write_clip(photos: list[Path], file: Path) -> None:
    with av.open(file, "w") as container:
        stream = container.add_stream("h264", 30, {"preset": "veryfast"})
        stream.width, stream.height = CLIP_SIZE
        for number in range(CLIP_FRAMES):
            with Image.open(photos[number // 30]) as photo:
                panned = np.roll(photo.convert("RGB").resize(CLIP_SIZE), 4 * number, axis=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(panned, "rgb24")))
        container.mux(stream.encode())


def paces(bundle: Path, photos: list[Path], clip: Path) -> dict[str, float]:
    artifact = open_artifact(bundle)
    load, engine = artifact.manifest.preprocessing.load, CpuSession(artifact.model_file, THREADS)
    pixels = load(photos[0])[None]
    return {
        "The model alone": per_second(lambda: (engine(pixels) for _ in photos)),
        "Decoding alone": per_second(lambda: prefetch(load, photos)),
        "A plain loop": per_second(lambda: (engine(load(photo)[None]) for photo in photos)),
        "`predict`": per_second(lambda: vitedge.predict(bundle, photos, threads=THREADS)),
        "`predict`, on 720p H.264": list(vitedge.predict(bundle, clip, threads=THREADS))[-1].fps,
    }


def main() -> int:
    given = data_options(__doc__).parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    steel, photos = (find_inputs(given.data / name) for name in ("steel-defects", "imagenet-val"))
    with TemporaryDirectory(dir=given.out) as scratch:
        few, many = (costs_at(n, steel, Path(scratch, str(n))) for n in (USUAL, TIMES * USUAL))
        write_clip(photos, clip := Path(scratch, "clip.mp4"))
        rates = paces(Path(scratch, str(USUAL), "small", "bundle"), photos, clip)
    rows, goals = [], {}
    for command, small in few.items():
        large = many[command]
        slower, fuller = large.seconds / small.seconds, large.peak_gb / small.peak_gb
        seconds = f"{small.seconds:.1f} to {large.seconds:.1f}", f"{slower:.1f}x"
        memory = f"{small.peak_gb:.2f} to {large.peak_gb:.2f}", f"{fuller:.2f}x"
        rows.append([f"`{command}`", *seconds, *memory])
        goals |= {f"{command}'s time": slower <= TIMES, f"{command}'s peak": fuller <= MAX_GROWTH}
    print_markdown(["Command", "Seconds", "Growth", "Peak GB", "Growth"], rows)
    print()
    plain = rates["A plain loop"]
    rows = [[name, f"{rate:.0f}", f"{rate / plain:.2f}x"] for name, rate in rates.items()]
    print_markdown(["What", "Images a second", "Against the loop"], rows)
    # With no core to spare, the two can only take turns.
    in_turns = 1 / (1 / rates["The model alone"] + 1 / rates["Decoding alone"])
    return report_goals(goals | {"decoding": rates["`predict`"] >= MIN_PACE * in_turns})


if __name__ == "__main__":
    sys.exit(main())
