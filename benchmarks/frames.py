"""What a 1080p BGR frame adds to a prediction, against Pillow's and OpenCV's resize alone.

python benchmarks/frames.py --data DATA --out runs/frames
"""

import sys
from functools import partial

import cv2
import numpy as np
from common import THREADS, data_options, print_markdown, report_goals
from PIL import Image

import vitedge
from vitedge.deploy.artifact import open_artifact
from vitedge.runtime.device.timing import Workload, time_in_turns

MODEL, FRAME, RUNS = "mobilenetv3_large_100", (1920, 1080), 300
# The most that each filter may add, as a multiple of its peer.
GOALS = {"bicubic": 1.2, "bilinear": 1.2, "fast": 0.5}


def main() -> int:
    given = data_options(__doc__).parse_args()
    photo = Image.open(min((given.data / "imagenet-calibration").iterdir())).convert("RGB")
    image, rows, goals = photo.resize(FRAME), [], {}
    frame = np.asarray(image)[:, :, ::-1].copy()
    for resize in ("squash", "crop:0.875"):
        for name, most in GOALS.items():
            out = given.out / f"{name}-{resize[:4]}"
            vitedge.export_model(MODEL, out, filter=name, resize=resize)
            framing = open_artifact(out / "bundle").manifest.preprocessing
            size = framing.resized_width_height(FRAME)
            predictor = vitedge.Predictor(out, threads=THREADS)
            peer = partial(cv2.resize, frame, size, interpolation=cv2.INTER_AREA)
            if name != "fast":
                peer = partial(image.resize, size, Image.Resampling[name.upper()])
            small = cv2.resize(frame, framing.resize)
            runs = [*(partial(predictor, each, order="bgr") for each in (small, frame)), peer]
            rounds = time_in_turns(list(map(Workload, runs)), RUNS)
            alone, whole, theirs = np.median(np.concatenate(list(rounds), axis=1), axis=1)
            ratio = (whole - alone) / theirs
            whose = "OpenCV's area" if name == "fast" else "Pillow's"
            times = [f"{each:.1f}" for each in (alone, whole, whole - alone)]
            rows.append(
                [f"`{resize}`", f"`{name}`", *times, f"{whose}, {theirs:.1f}", f"{ratio:.2f}"]
            )
            goals[f"{name} with {resize}"] = ratio <= most
    headings = [
        "`--resize`",
        "`--filter`",
        "Small frame",
        "1080p",
        "Added",
        "Resize alone",
        "Ratio",
    ]
    print_markdown(headings, rows)
    return report_goals(goals)


if __name__ == "__main__":
    sys.exit(main())
