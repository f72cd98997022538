"""Finding defects in the magnetic tiles, beside anomalib, and how that scales.

python benchmarks/anomalies.py --data DATA --out DIR --anomalib ENV/bin/python

ENV is an environment of its own, with `pip install anomalib onnx onnxscript`. Whatever --out has
finished is kept. It exits 1 if a goal is missed.
"""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from common import THREADS, data_options, made, print_markdown, report_goals
from PIL import Image, ImageEnhance

import vitedge
from vitedge.data.folders import labelled_images
from vitedge.runtime.backends.onnxruntime_backend import CpuSession, open_session, session_options
from vitedge.runtime.device.timing import Workload, time_in_turns
from vitedge.tasks.figures import Outcomes
from vitedge.tasks.metrics import AUROC

MODEL, PEERS = "facebook/dinov2-small", ("PatchCore", "PaDiM", "AnomalyDINO")
RUNS, FRAME_RUNS, FALSE_REJECTS = 40, 4, 0.05
FRAME, TILE = (4000, 3000), 448


def main() -> int:
    parser = data_options(__doc__)
    parser.add_argument("--anomalib", type=Path, required=True, help="the Python that has it")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    given = parser.parse_args()
    data, out = given.data.resolve() / "tiles", given.out.resolve()
    cost = made(out / "finetune", "finetune", MODEL, data)
    made(out / "search", "search", out / "finetune", data, max_drop=1)
    scores = {name: our_scores(out / name, data) for name in ("finetune", "search")}
    files = {name: out / name / "bundle/model.onnx" for name in scores}
    for name in given.peers:
        scores[name], files[name] = of_peer(name, given.anomalib, data, out / name)
    ms = dict(zip(files, in_turns([*map(on_noise, files.values())], RUNS), strict=True))
    auroc, caught = (
        dict(zip(scores, column, strict=True))
        for column in zip(*map(figures, scores.values()), strict=True)
    )
    megabytes = {
        name: sum(x.stat().st_size for x in file.parent.glob(f"{file.name}*")) / 1e6
        for name, file in files.items()
    }
    first = given.peers[0]
    rows = [
        [
            *(name, f"{auroc[name]:.1f}", f"{caught[name]:.0%}", f"{ms[name]:.1f}"),
            *(f"{ms[first] / ms[name]:.2f}x", f"{megabytes[name]:.0f}"),
        ]
        for name in files
    ]
    print_markdown(["Model", "AUROC", "Caught", "ms", f"Against {first}", "File MB"], rows)
    print(f"\n`finetune` takes {cost.seconds / 60:.1f} minutes and {cost.peak_gb:.1f} GB.")
    goals = {
        "an AUROC of 94": auroc["finetune"] >= 94,
        **{f"above {name}": auroc["finetune"] > auroc[name] for name in given.peers},
        "three defects in four": caught["finetune"] >= 0.75,
        "the search within 1 point": auroc["search"] >= auroc["finetune"] - 1,
        "the search at 5x PatchCore": ms.get("PatchCore", 0) >= 5 * ms["search"],
        "the search under 30 MB": megabytes["search"] < 30,
        "`finetune` in 5 minutes": cost.seconds <= 300,
    }
    return report_goals(goals | with_more_images(data, out) | on_a_large_frame(data, out))


def our_scores(run: Path, data: Path) -> dict[str, float]:
    return {each.path: each.anomaly for each in vitedge.predict(run, data / "test")}


def of_peer(name: str, python: Path, data: Path, out: Path) -> tuple[dict[str, float], Path]:
    if not [*out.rglob("*.onnx")]:
        script = Path(__file__).with_name("anomalib_peer.py")
        subprocess.run([python, script, name, data, out], check=True)
    return json.loads((out / "scores.json").read_text()), next(out.rglob("*.onnx"))


def figures(scores: dict[str, float]) -> tuple[float, float]:
    """With the share of defects above the threshold that rejects 5% of these very good parts."""
    truth = np.array([Path(path).parent.name != "good" for path in scores])
    values = np.array([*scores.values()])
    caught = (values[truth] > np.quantile(values[~truth], 1 - FALSE_REJECTS)).mean()
    return AUROC.points(Outcomes(truth, truth, values)), float(caught)


def on_noise(file: Path) -> partial:
    """anomalib's files take any size, and resize it themselves."""
    session = open_session(file, session_options(THREADS))
    [given] = session.get_inputs()
    size = [side if isinstance(side, int) else 256 for side in given.shape[2:]]
    pixels = np.random.default_rng(0).random((1, 3, *size), np.float32)
    return partial(session.run, None, {given.name: pixels})


def in_turns(jobs: list, runs: int) -> list[float]:
    rounds = time_in_turns([Workload(job) for job in jobs], runs, per_turn=min(runs // 2, 4))
    return np.median(np.concatenate([*rounds], axis=1), axis=1).tolist()


def with_more_images(data: Path, out: Path) -> dict[str, bool]:
    """Each good tile is saved ten times, in other light and with other edges."""
    if not (more := out / "more-images").exists():
        (more / "train/good").mkdir(parents=True)
        (more / "test").symlink_to(data / "test")
        for image in labelled_images(data / "train"):
            picture = Image.open(image.path)
            for at in range(10):
                cut = picture.crop((at, at, picture.width, picture.height))
                lit = ImageEnhance.Brightness(cut).enhance(0.9 + at / 50)
                lit.save(more / f"train/good/{image.path.stem}-{at}.jpg")
    cost = made(out / "more", "finetune", MODEL, more)
    files = [out / name / "bundle/model.onnx" for name in ("finetune", "more")]
    before, after = in_turns([*map(on_noise, files)], RUNS)
    growth = files[1].stat().st_size / files[0].stat().st_size
    print(
        f"With ten times the good images, the file is {growth:.3f} times as large and takes "
        f"{after / before:.2f} times as long. `finetune` takes {cost.seconds / 60:.1f} minutes and "
        f"{cost.peak_gb:.1f} GB."
    )
    is_same = growth < 1.01 and after < 1.05 * before
    return {"no larger and no slower": is_same, "under 3 GB": cost.peak_gb < 3}


def on_a_large_frame(data: Path, out: Path) -> dict[str, bool]:
    made(out / "tiled", "finetune", MODEL, data, tile=TILE, size=224)
    predictor = vitedge.Predictor(out / "tiled", threads=THREADS)
    frame = np.array(Image.open(min((data / "test/good").iterdir())).convert("RGB").resize(FRAME))
    framing = predictor._model.preprocessing
    tiles = len(framing.tile_corners(framing.resized_width_height(FRAME)))
    session = CpuSession(out / "tiled/bundle/model.onnx", THREADS)
    pixels = session.sample_input(1)
    jobs = [partial(predictor, frame), lambda: [session(pixels) for _ in range(tiles)]]
    whole, bare = in_turns(jobs, FRAME_RUNS)
    print(
        f"A frame of {tiles} tiles takes {whole:.0f} ms, {whole / bare:.2f} times their inference."
    )
    return {"a frame within 1.15 times its tiles": whole <= 1.15 * bare}


if __name__ == "__main__":
    sys.exit(main())
