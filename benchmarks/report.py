"""The time and size of a report over 1,000 classes and 50,000 images. It exits 1 past a limit.

It takes a finished run, with its pictures, and gives each model made-up answers of that number.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import report_goals

import vitedge
from vitedge.runtime.inputs.files import PICTURES_FOLDER
from vitedge.tasks.figures import class_figures

CLASSES, IMAGES = 1000, 50_000
MAX_SECONDS, MAX_MB = 10, 5


def enlarged(run: Path, folder: Path) -> None:
    """Its errors fall evenly on all classes, which fills far more of the matrix than real ones."""
    results, random = vitedge.load_results(run), np.random.default_rng(0)
    truth, labels = np.arange(IMAGES) % CLASSES, [f"class {index}" for index in range(CLASSES)]
    was_right = random.random(IMAGES) < 0.8
    for variant in results.variants:
        right = was_right ^ (random.random(IMAGES) < 0.05)
        said = np.where(right, truth, random.integers(CLASSES, size=IMAGES))
        variant.classes = class_figures(said, truth, labels, was_right)
    (folder / "results.json").write_text(results.model_dump_json(), encoding="utf-8")
    if (run / PICTURES_FOLDER).is_dir():
        shutil.copytree(run / PICTURES_FOLDER, folder / PICTURES_FOLDER)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        enlarged(parser.parse_args().run, Path(folder))
        page, started = Path(folder, "report.html"), time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "vitedge", "report", folder, "--out", page], check=True
        )
        seconds, megabytes = time.perf_counter() - started, page.stat().st_size / 1e6
    print(f"{seconds:.1f} s, with Python's start, and {megabytes:.2f} MB.")
    return report_goals({"time": seconds < MAX_SECONDS, "size": megabytes < MAX_MB})


if __name__ == "__main__":
    sys.exit(main())
