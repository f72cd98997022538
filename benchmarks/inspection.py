"""`finetune` and then the recipe `inspection`, as a user runs them: on steel, or on natural photos.

It exits 1 if a goal is missed.
"""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from common import MODEL, THREADS, data_options, report_goals
from natural_task import write_natural_task

import vitedge

MOBILENET = "mobilenetv3_large_100"


def main() -> int:
    parser = data_options(__doc__)
    parser.add_argument("task", choices=["steel", "natural"])
    given = parser.parse_args()
    return report_goals((steel if given.task == "steel" else natural)(given.data, given.out))


def steel(data: Path, out: Path) -> dict[str, bool]:
    """The two commands are timed from an empty cache."""
    os.environ["VITEDGE_CACHE"] = str(out / "cache")
    if out.exists():
        sys.exit(f"{out} exists, and finished work would not be timed. Give a new --out.")
    data, started = data / "steel-defects", time.perf_counter()
    results = _finetune_and_shrink(data, out)
    minutes = (time.perf_counter() - started) / 60
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    ours = results.variant("inspection")
    mobilenet = next(each for each in results.variants if each.name.startswith(MOBILENET))
    share = ours.latency_ms.p50 / mobilenet.latency_ms.p50
    print(f"{minutes:.1f} min, {peak_gb:.1f} GB, {share:.2f} of MobileNet's latency.", flush=True)
    return {
        "time": minutes <= 20,
        "memory": peak_gb <= 6,
        "top-1": ours.top1 >= 99,
        "speed": share < 1,
    }


def natural(data: Path, out: Path) -> dict[str, bool]:
    data = write_natural_task(data, out / "photos")
    ours = _finetune_and_shrink(data, out, "--baseline", "none").variant("inspection")
    vitedge.export_model(out / "tuned", out / "int8", precision="int8", calibration=data / "train")
    int8, shrunk = vitedge.benchmark([out / "int8", out / "shrunk"], threads=THREADS)
    speed = int8.latency_ms.p50 / shrunk.latency_ms.p50
    print(f"{speed:.2f}x the speed of int8 ({int8.latency_ms.p50:.1f} ms), timed in turns.")
    return {"drop": ours.drop <= 2, "speed": speed >= 1.2}


def _finetune_and_shrink(data: Path, out: Path, *options: str) -> vitedge.Results:
    _vitedge("finetune", MODEL, "--data", data, "--out", out / "tuned")
    recipe = "--recipe", "inspection"
    _vitedge("compress", out / "tuned", "--data", data, *recipe, "--out", out / "shrunk", *options)
    return vitedge.load_results(out / "shrunk")


def _vitedge(*arguments: object) -> None:
    command = [sys.executable, "-m", "vitedge", *arguments, "--threads", THREADS]
    subprocess.run(list(map(str, command)), check=True)


if __name__ == "__main__":
    sys.exit(main())
