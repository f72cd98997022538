"""Segmenting CamVid, beside stock INT8 forms of the same model, and what scoring holds in memory.

python benchmarks/segmentation.py --data DATA --out DIR

It needs the extra `peers`. Whatever --out has finished is kept. It exits 1 if a goal is missed.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from common import THREADS, alone, data_options, made, print_markdown, report_goals
from PIL import Image
from sklearn.metrics import jaccard_score
from stock_tools import write_dynamic, write_float, write_nncf

import vitedge
from vitedge.data.folders import unlabelled_images
from vitedge.data.roles import draw
from vitedge.deploy.artifact import open_artifact
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.device.timing import Workload, time_in_turns

MODEL, RUNS, CALIBRATION, FEW = "facebook/dinov2-small", 24, 32, 20


def main() -> int:
    given = data_options(__doc__).parse_args()
    data, out = given.data.resolve() / "camvid", given.out.resolve()
    costs = {"finetune": made(out / "finetune", "finetune", MODEL, data)}
    costs["search"] = made(out / "search", "search", out / "finetune", data, max_drop=1)
    results = vitedge.load_results(out / "search")
    original, winner = results.variant(results.reference), results.variant(results.chosen)
    jobs = stock_forms(out / "finetune/bundle", data, out / "stock")
    peers = [*jobs]
    for each in results.variants:
        session = CpuSession(out / "search" / each.bundle / "model.onnx", THREADS)
        jobs[each.name] = partial(session, session.sample_input(1))
    rounds = time_in_turns([*map(Workload, jobs.values())], RUNS)
    ms = dict(zip(jobs, np.median(np.concatenate([*rounds], axis=1), axis=1), strict=True))
    peer, scores = min(map(ms.get, peers)), {x.name: f"{x.accuracy:.2f}" for x in results.variants}
    rows = [[name, scores.get(name, ""), f"{x:.1f}", f"{peer / x:.2f}x"] for name, x in ms.items()]
    print_markdown(["Model", "mIoU", "ms", "Against the faster stock form"], rows)
    for name, cost in costs.items():
        print(f"`{name}` takes {cost.seconds / 60:.1f} minutes and {cost.peak_gb:.1f} GB.")
    theirs = by_scikit_learn(out / "search", data / "val")
    print(f"scikit-learn gives {theirs:.4f} where we give {winner.accuracy:.4f}.")
    few, many = (peak_of_scoring(out / "search", data / "val", out, n) for n in (FEW, 10 * FEW))
    print(f"Scoring {FEW} images takes {few:.3f} GB, and ten times as many {many:.3f} GB.")
    return report_goals(
        {
            "`finetune` in 20 minutes": costs["finetune"].seconds <= 1200,
            "the search within 1 point": winner.accuracy >= original.accuracy - 1,
            "the search at 2x stock INT8": peer >= 2 * ms[winner.name],
            "the mIoU of scikit-learn": abs(theirs - winner.accuracy) <= 0.01,
            "no more memory": many <= 1.1 * few,
        }
    )


def stock_forms(bundle: Path, data: Path, out: Path) -> dict[str, partial]:
    """Of PyTorch's own export. Like ours here, each is timed without the enlarging and argmax."""
    import openvino

    framing = open_artifact(bundle).manifest.preprocessing
    plain, dynamic, nncf = (out / name for name in ("float.onnx", "dynamic.onnx", "nncf.xml"))
    if not nncf.exists():
        out.mkdir(exist_ok=True)
        write_float(vitedge.load_model(bundle), framing.size, plain, any_batch=False)
        write_dynamic(plain, dynamic)
        images = draw(unlabelled_images(data / "train/images"), CALIBRATION)
        write_nncf(plain, nncf, images, framing)
    settings = {"INFERENCE_NUM_THREADS": THREADS}
    runners = {
        "ONNX Runtime's dynamic INT8": CpuSession(dynamic, THREADS),
        "NNCF's INT8, in OpenVINO": openvino.Core().compile_model(nncf, "CPU", settings),
    }
    pixels = framing.load(min((data / "train/images").iterdir()))[None]
    return {name: partial(runner, pixels) for name, runner in runners.items()}


def by_scikit_learn(run: Path, side: Path) -> float:
    found = list(vitedge.predict(run, side / "images"))
    true = np.ravel([Image.open(side / f"masks/{Path(x.path).stem}.png") for x in found])
    said = np.ravel([each.map for each in found])
    return 100 * jaccard_score(true[true != 255], said[true != 255], average="macro")


def peak_of_scoring(run: Path, side: Path, out: Path, count: int) -> float:
    """Each round of the images loses one more column, so that none is a copy."""
    images, folder = sorted((side / "images").iterdir()), out / f"scoring-{count}"
    for at in range(count):
        turn, image = at // len(images), images[at % len(images)]
        for part, path in (("images", image), ("masks", side / f"masks/{image.stem}.png")):
            (folder / part).mkdir(parents=True, exist_ok=True)
            picture = Image.open(path)
            picture.crop((turn, 0, *picture.size)).save(folder / f"{part}/{at}.png")
    (folder / "classes.txt").write_bytes((side.parent / "classes.txt").read_bytes())
    return alone(_evaluate, run, folder)[1].peak_gb


def _evaluate(run: Path, folder: Path) -> None:
    vitedge.evaluate(run, folder)


if __name__ == "__main__":
    sys.exit(main())
