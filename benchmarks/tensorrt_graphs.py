"""The accuracy of the graphs for TensorRT, scored through ONNX Runtime on the CPU.

No GPU is needed, and nothing is timed. It exits 1 if a recipe misses its goal.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from common import build_alone, options, print_markdown

import vitedge
from vitedge.data.roles import draw, split_images
from vitedge.deploy.artifact import open_artifact
from vitedge.deploy.harness import cpu_harness
from vitedge.measure.variants import Entry, measure_variants
from vitedge.report.cells import COLUMNS, describe_conditions

# Points of top-1 lost, and the share of the original's MACs.
GOALS = {"int8": (0.7, 1.0), "jetson": (1.5, 0.7)}
SHOWN = ("top-1", "drop", "95% interval", "agrees %", "file MB")


def main() -> int:
    parser = options(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--limit", type=int, help="score only this many images")
    parser.add_argument("--target", default="jetson-orin-nano")
    parser.add_argument("--recipes", nargs="+", default=list(GOALS))
    given = parser.parse_args()
    images = draw(split_images(given.data, given.calibration).score, given.limit)
    harness = replace(cpu_harness(2), accuracy_only=True)
    with tempfile.TemporaryDirectory() as scratch:
        vitedge.export_model(given.model, scratch)
        entries = [Entry("FP32", "reference", open_artifact(Path(scratch, "bundle")), None)]
        for name in given.recipes:
            build_alone(given.model, name, given.calibration, Path(scratch, name), given.target)
            entries.append(Entry(name, "compressed", open_artifact(Path(scratch, name)), None))
        variants = measure_variants(entries, images, harness).variants
    rows, missed = [], []
    for variant in variants:
        share = variant.gmacs_exported / variants[0].gmacs_exported
        rows.append([variant.name, *(COLUMNS[name](variant) for name in SHOWN), f"{share:.1%}"])
        most_drop, most_share = GOALS.get(variant.name, (100, 1))
        missed += [variant.name] * (round(variant.drop, 6) > most_drop or share > most_share)
    print_markdown(["model", *SHOWN, "MACs"], rows)
    print(f"\n{len(images)} images. {describe_conditions(harness.conditions, 1)}")
    print(f"Missed: {', '.join(missed)}." if missed else "Every goal is met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
