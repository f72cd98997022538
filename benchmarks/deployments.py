"""Accuracy where a model is deployed: in C++, by nvinfer's arithmetic, and on emulated ARM boards.

python benchmarks/deployments.py --data DATA --out runs/deployments [ports] [arm]

It needs `make cpp arm64`, and takes its emulators from the tests.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
from common import THREADS, data_options, print_markdown, report_goals

import vitedge

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from ports import BOARDS, Nvinfer, build_cpp, emulated_python

MAX_POINTS = 0.5
EMULATED_IMAGES = 10


def ports(data: Path, out: Path) -> dict[str, bool]:
    caltech, run = data / "caltech", out / "caltech"
    vitedge.finetune("vit_small_patch16_224", caltech, run, threads=THREADS)
    paths = sorted((caltech / "val").glob("*/*"))
    for kind in ("cpp", "deepstream"):
        shutil.rmtree(out / kind, ignore_errors=True)
        vitedge.pack(run, kind, out / kind)
    command = [build_cpp(out / "cpp"), "--pack", out / "cpp", "--self-test", *paths]
    lines, nvinfer = (
        subprocess.check_output(command, text=True).splitlines(),
        Nvinfer(out / "deepstream"),
    )
    answers = {
        "The Python bundle": [each.label for each in vitedge.predict(run, paths)],
        "C++": [line.split("\t")[1] for line in lines[1:]],
        "nvinfer's arithmetic": [nvinfer.label(cv2.imread(str(path))) for path in paths],
    }
    truth, own = (
        np.array([path.parent.name for path in paths]),
        np.array(answers["The Python bundle"]),
    )
    top1 = {name: 100 * (truth == said).mean() for name, said in answers.items()}
    rows = [[x, f"{top1[x]:.2f}", f"{100 * (own == answers[x]).mean():.1f}"] for x in answers]
    print_markdown(["Run by", "Top-1", "Agrees %"], rows)
    return {name: abs(top1[name] - top1["The Python bundle"]) <= MAX_POINTS for name in answers}


def arm(data: Path, out: Path) -> dict[str, bool]:
    """An emulated image takes seconds, so all are scored here, and a few then checked there."""
    photos, rows, agreement = data / "imagenet-val", [], {}
    options = {"calibration": data / "imagenet-calibration", "recipe": "int8", "analysis": False}
    for target in ("onnxruntime", "arm64"):
        run = out / target
        results = vitedge.compress(
            "deit_small_patch16_224", photos, run, target=target, baselines=["none"], **options
        )
        int8 = results.variant(results.chosen)
        agreement[target] = int8.agreement
        rows.append(
            [f"`{target}`", f"{int8.top1:.2f}", f"{int8.drop:z.2f}", f"{int8.agreement:.2f}"]
        )
    print_markdown(["Target", "Top-1", "Drop", "Agrees with float %"], rows)
    paths = sorted(photos.glob("*/*"))[:: 1500 // EMULATED_IMAGES]
    here = list(vitedge.predict(run, paths))
    goals = {"ARM agrees with float no less": agreement["arm64"] >= agreement["onnxruntime"]}
    for board in BOARDS:
        shutil.rmtree(out / board, ignore_errors=True)
        script = [emulated_python(board, (out / board).resolve()), run / "bundle/predict.py"]
        output = subprocess.check_output([*script, "--self-test", "--json", *paths], text=True)
        test, *there = map(json.loads, output.splitlines())
        same = sum(x.label == y["label"] for x, y in zip(here, there, strict=True))
        apart = max(abs(x.score - y["score"]) for x, y in zip(here, there, strict=True))
        print(
            f"{board}: the self-test is {test['logit_distance']:.1%} off, {same} of {len(paths)} "
            f"answers are the same, and no score is more than {apart:.3f} apart."
        )
        goals[f"{board} answers as it was scored"] = same == len(paths)
    return goals


def main() -> int:
    parser, parts = data_options(__doc__), {"ports": ports, "arm": arm}
    parser.add_argument("parts", nargs="*", default=list(parts))
    given, goals = parser.parse_args(), {}
    for part in given.parts:
        goals |= parts[part](given.data, given.out)
    return report_goals(goals)


if __name__ == "__main__":
    sys.exit(main())
