"""The shipped recipes beside the peer, in one run: accuracy, speed, size and the cost of building.

It exits 1 if a recipe misses its goal.
"""

import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from common import THREADS, Cost, build_alone, options, print_markdown
from stock_tools import Stock, write_dynamic, write_float

import vitedge
from vitedge.data.roles import draw, split_images
from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.deploy.harness import cpu_harness
from vitedge.measure.results import Variant
from vitedge.measure.variants import Entry, measure_variants
from vitedge.report.cells import COLUMNS, describe_conditions
from vitedge.runtime.manifest import file_sha256

MAX_GB = 4
SHOWN = ("top-1", "drop", "95% interval", "agrees %", "p50 ms", "file MB", "RAM MB")


@dataclass(frozen=True)
class Goal:
    drop: float
    speed: float
    seconds: float
    size_share: float = 1


GOALS = {
    "int8": Goal(drop=0.5, speed=1.0, seconds=180, size_share=0.27),
    "balanced": Goal(drop=1.0, speed=1.3, seconds=360),
    "fast": Goal(drop=4.0, speed=2.0, seconds=360),
}


def main() -> int:
    parser = options(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--limit", type=int, help="score only this many images")
    given = parser.parse_args()
    images = draw(split_images(given.data, given.calibration).score, given.limit)
    harness = cpu_harness(THREADS)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        costs = {
            name: build_alone(given.model, name, given.calibration, folder / name) for name in GOALS
        }
        entries = [
            *_float_and_peer(given.model, folder),
            *(Entry(name, "compressed", open_artifact(folder / name), None) for name in GOALS),
        ]
        variants = measure_variants(entries, images, harness).variants
    original, peer = variants[0], variants[2]
    rows, missed = [], []
    for variant in variants:
        speed, cost = peer.latency_ms.p50 / variant.latency_ms.p50, costs.get(variant.name)
        built = [f"{cost.seconds:.0f}", f"{cost.peak_gb:.1f}"] if cost else ["-", "-"]
        cells = [COLUMNS[name](variant) for name in SHOWN]
        rows.append([variant.name, f"{speed:.2f}x", *cells, *built])
        missed += _misses(variant, speed, variant.size_mb / original.size_mb, cost) if cost else []
    print_markdown(["model", "against the peer", *SHOWN, "build s", "build GB"], rows)
    print(f"\n{len(images)} images. {describe_conditions(harness.conditions, 1)}")
    print(f"Missed: {', '.join(missed)}." if missed else "Every goal is met.")
    return bool(missed)


def _float_and_peer(model: str, folder: Path) -> list[Entry]:
    vitedge.export_model(model, folder / "original")
    ours = open_artifact(folder / "original" / "bundle")
    stock, peer = folder / "stock.onnx", folder / "peer.onnx"
    write_float(Stock(model), ours.manifest.preprocessing.size, stock, any_batch=False)
    write_dynamic(stock, peer)
    return [
        Entry("FP32, our export", "reference", ours, None),
        Entry("FP32, PyTorch's export", "baseline", _with_file(ours, stock), None),
        Entry("the peer", "baseline", _with_file(ours, peer), None),
    ]


def _with_file(artifact: Artifact, file: Path) -> Artifact:
    """Another tool's file of the same model, with that model's labels and preprocessing."""
    manifest = artifact.manifest.model_copy(
        update={"model_file": file.name, "hashes": {file.name: file_sha256(file)}}
    )
    return replace(artifact, folder=file.parent, manifest=manifest)


def _misses(variant: Variant, speed: float, size_share: float, cost: Cost) -> list[str]:
    goal = GOALS[variant.name]
    met = {
        "accuracy": round(variant.drop, 6) <= goal.drop,
        "speed": speed >= goal.speed,
        "size": size_share <= goal.size_share,
        "build time": cost.seconds <= goal.seconds,
        "build memory": cost.peak_gb < MAX_GB,
    }
    return [f"{variant.name} {what}" for what in met if not met[what]]


if __name__ == "__main__":
    sys.exit(main())
