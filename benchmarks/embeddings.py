"""DINOv2-S as an embedding model on Caltech: the recipe `int8`, and a search within one point.

python benchmarks/embeddings.py --data DATA --out runs/embeddings
"""

import sys

from common import THREADS, data_options, print_markdown, report_goals

import vitedge
from vitedge.report.cells import describe_range

MODEL = "facebook/dinov2-small"


def main() -> int:
    given = data_options(__doc__).parse_args()
    data, runs = given.data / "caltech", {name: given.out / name for name in ("int8", "search")}
    options = {"output": "embedding", "threads": THREADS, "baselines": ["none"], "analysis": False}
    searched = vitedge.search(MODEL, data, runs["search"], max_drop=1, **options)
    rounded = vitedge.compress(MODEL, data, runs["int8"], recipe="int8", **options)
    int8, found = (each.variant(each.chosen) for each in (rounded, searched))
    original = rounded.variant(rounded.reference)
    # The first is the peer that speeds are against.
    timings = vitedge.benchmark([*runs.values(), runs["int8"] / original.bundle], threads=THREADS)
    rows = [
        [
            variant.name,
            f"{variant.accuracy:.2f}",
            f"{variant.drop:z.2f} ({describe_range(variant.drop_ci)})",
            f"{variant.metrics['cosine'] / 100:.4f}",
            f"{timing.latency_ms.p50:.1f}",
            f"{timing.speedup:.2f}x ({describe_range(timing.speedup_ci)})",
        ]
        for variant, timing in zip((int8, found, original), timings, strict=True)
    ]
    print_markdown(["Model", "Recall@1", "Drop", "Cosine", "ms", "Against `int8`"], rows)
    print(f"The search took {searched.search.seconds / 60:.1f} minutes, and chose {found.source}.")
    goals = {
        "`int8` keeps a cosine of 0.98": int8.metrics["cosine"] >= 98,
        "`int8` loses at most 0.5 points": int8.drop <= 0.5,
        "the search loses at most 1 point": found.drop <= 1,
        "the search is 1.3x as fast as `int8`": timings[1].speedup >= 1.3,
    }
    return report_goals(goals)


if __name__ == "__main__":
    sys.exit(main())
