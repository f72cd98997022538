"""The peak memory of building, for few and for many calibration images."""

import tempfile
from pathlib import Path

import yaml
from common import build_alone, options, print_markdown

COUNTS = (32, 512)
PASSES = [
    {"reduce_tokens": {"keep": 0.1}},
    {"prune_heads": {"ratio": 0.1}},
    {"prune_mlp": {"ratio": 0.1}},
    {"quantize": {"mode": "static"}},
]


def main() -> None:
    given = options(__doc__).parse_args()
    costs = []
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as scratch:
            recipe, bundle = Path(scratch, "recipe.yaml"), Path(scratch, "bundle")
            calibration = {"images": count, "pruning_images": count}
            recipe.write_text(yaml.safe_dump({"calibration": calibration, "passes": PASSES}))
            costs.append(build_alone(given.model, str(recipe), given.calibration, bundle))
    rows = [
        [
            str(count),
            f"{cost.seconds:.0f}",
            f"{cost.peak_gb:.2f}",
            f"{cost.peak_gb / costs[0].peak_gb:.2f}x",
        ]
        for count, cost in zip(COUNTS, costs, strict=True)
    ]
    print_markdown(["images", "seconds", "peak GB", "against the fewest"], rows)


if __name__ == "__main__":
    main()
