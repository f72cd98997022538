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
from ports import Nvinfer, build_cpp, emulated_python

MAX_POINTS = 0.5
FRAME = 320, 240
# An emulated image takes 3.5 s, so a Pi 5 gets every second photo, and a Pi 4 the first few.
EMULATED_STRIDE = 2
PI_4_IMAGES = 20


def ports(data: Path, out: Path) -> dict[str, bool]:
    caltech, run = data / "caltech", out / "caltech"
    vitedge.finetune("vit_small_patch16_224", caltech, run, threads=THREADS)
    paths = [_as_frame(path, out / "frames") for path in sorted((caltech / "val").glob("*/*"))]
    for kind, frame_size in (("cpp", None), ("deepstream", FRAME)):
        shutil.rmtree(out / kind, ignore_errors=True)
        vitedge.pack(run, kind, out / kind, frame_size=frame_size)
    command = [build_cpp(out / "cpp"), "--pack", out / "cpp", "--self-test", *paths]
    lines = subprocess.check_output(command, text=True).splitlines()
    nvinfer = Nvinfer(out / "deepstream")
    answers = {
        "The Python bundle": [each.label for each in vitedge.predict(run, paths)],
        "C++": [line.split("\t")[1] for line in lines[1:]],
        "nvinfer's arithmetic": [nvinfer.label(cv2.imread(str(path))) for path in paths],
    }
    truth = np.array([path.parent.name for path in paths])
    own = np.array(answers["The Python bundle"])
    top1 = {name: 100 * (truth == said).mean() for name, said in answers.items()}
    rows = [[x, f"{top1[x]:.2f}", f"{100 * (own == answers[x]).mean():.1f}"] for x in answers]
    print_markdown(["Run by", "Top-1", "Agrees %"], rows)
    return {name: abs(top1[name] - top1["The Python bundle"]) <= MAX_POINTS for name in answers}


def _as_frame(photo: Path, folder: Path) -> Path:
    """A camera gives one size, and the pack for DeepStream is made for that."""
    frame = folder / photo.parent.name / f"{photo.stem}.png"
    frame.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(frame), cv2.resize(cv2.imread(str(photo)), FRAME))
    return frame


def on_board(board: str, run: Path, paths: list[Path]) -> np.ndarray:
    """The labels. The script fails if the self-test does."""
    shutil.rmtree(folder := (run / board).resolve(), ignore_errors=True)
    script = [emulated_python(board, folder), run / "bundle/predict.py"]
    output = subprocess.check_output([*script, "--self-test", "--json", *paths], text=True)
    test, *answers = map(json.loads, output.splitlines())
    print(f"{board} passes the self-test, {test['logit_distance']:.1%} from the stored outputs.")
    return np.array([each["label"] for each in answers])


def arm(data: Path, out: Path) -> dict[str, bool]:
    photos, for_x86, for_arm = data / "imagenet-val", out / "onnxruntime", out / "arm64"
    options = {"calibration": data / "imagenet-calibration", "recipe": "int8", "analysis": False}
    for run in (for_x86, for_arm):
        vitedge.compress(
            "deit_small_patch16_224", photos, run, target=run.name, baselines=["none"], **options
        )
    paths = sorted(photos.glob("*/*"))[::EMULATED_STRIDE]
    exact, x86, arm_on_x86 = (
        np.array([each.label for each in vitedge.predict(bundle, paths)])
        for bundle in (for_x86 / "variants/original", for_x86, for_arm)
    )
    pi_4 = on_board("raspberry-pi-4", for_arm, paths[:PI_4_IMAGES])
    pi_5 = on_board("raspberry-pi-5", for_arm, paths)
    rows = [
        [f"`{run.name}`", machine, f"{100 * (labels == exact).mean():.2f}"]
        for run, machine, labels in (
            (for_x86, "x86", x86),
            (for_arm, "x86", arm_on_x86),
            (for_arm, "An emulated Pi 5", pi_5),
        )
    ]
    print_markdown(["Made for", "Run on", "Agrees with float %"], rows)
    print(f"The Pi 5 and x86 differ on {(pi_5 != arm_on_x86).sum()} of {len(paths)} photos.")
    return {
        "ARM agrees with float no less than x86": (pi_5 == exact).sum() >= (x86 == exact).sum(),
        "A Pi 4 answers as a Pi 5 does": np.array_equal(pi_4, pi_5[:PI_4_IMAGES]),
    }


def main() -> int:
    parser, parts = data_options(__doc__), {"ports": ports, "arm": arm}
    parser.add_argument("parts", nargs="*", default=list(parts))
    given, goals = parser.parse_args(), {}
    for part in given.parts:
        goals |= parts[part](given.data, given.out)
    return report_goals(goals)


if __name__ == "__main__":
    sys.exit(main())
