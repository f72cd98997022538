"""vitedge beside other tools, and beside what a user could assemble by hand, timed in one run.

It needs `pip install '.[peers]'`, resumes from --out, and exits 1 if a goal is missed.
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import THREADS, Cost, bare_workload, options, print_markdown, report_goals
from contenders import IN_PYTORCH, Contender, Workshop
from matplotlib.figure import Figure

import vitedge
from vitedge.data.roles import draw, split_images
from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.deploy.harness import cpu_harness, open_harness
from vitedge.deploy.targets import find_target
from vitedge.measure.scoring import tallies_of
from vitedge.models.loading import load_model
from vitedge.recipe_search.latency import LatencySampler, written
from vitedge.report.cells import describe_conditions
from vitedge.runtime.deployable import Deployment
from vitedge.runtime.device.timing import time_in_turns
from vitedge.runtime.engines import ONNXRUNTIME
from vitedge.runtime.manifest import file_sha256
from vitedge.support.cache import cached
from vitedge.support.messages import track
from vitedge.tasks.figures import paired_drop

# For each budget, the least speed against the peer.
GOALS = {1.0: 1.6, 2.0: 2.0}
SMALL_DROP, SMALL_SHARE = 1.5, 0.16
MAX_GB, LATENCY_ERROR = 6, 0.1
RUNS = {1: 60, 8: 4}
BATCH = 16
STYLES = {
    "float": ("#555555", "s"),
    "stock": ("#d55e00", "^"),
    "by hand": ("#e69f00", "D"),
    "vitedge": ("#0072b2", "o"),
}


@dataclass(frozen=True)
class Row:
    who: Contender
    cost: Cost
    top1: float
    drop: float
    interval: tuple[float, float]
    milliseconds: float
    throughput: float


def main() -> int:
    parser = options(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--targets", nargs="+", default=["onnxruntime"], help="to search for")
    parser.add_argument("--time-budget", type=float, default=30.0, help="of each search")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    shop = Workshop(given.model, given.data, given.calibration, given.out.resolve())
    jobs = [("original",), ("dynamic",), ("static",), ("nncf",), ("neural_compressor",)]
    jobs += [("by_hand", method, *GOALS) for method in ("merging", "resolution")]
    jobs += [("recipe", name, "onnxruntime") for name in ("small", "balanced", "fast")]
    jobs += [("search", b, target, given.time_budget) for target in given.targets for b in GOALS]
    rows = measure([each for job in jobs for each in shop.made(*job)], shop)
    within = (row for row in rows if row.who.kind == "stock" and row.drop <= 1)
    peer = min(within, key=lambda row: row.milliseconds)
    print_table(rows, peer)
    print(
        f"\nThe peer is {peer.who.name}. {describe_conditions(cpu_harness(THREADS).conditions, 1)}"
    )
    plot(rows, peer, given.out / "peers.png")
    return report_goals(goals(rows, peer, given.time_budget))


def measure(made: list[tuple[Contender, Cost]], shop: Workshop) -> list[Row]:
    images = draw(split_images(shop.data, shop.calibration).score, None)
    original = open_artifact(shop.out / "original" / "bundle")
    truth = original.manifest.truth(images)
    artifacts = [_as_artifact(who, original) for who, _ in made]
    pairs = [(who, artifact) for (who, _), artifact in zip(made, artifacts, strict=True)]
    hits = [_answers(who, artifact, images) == truth for who, artifact in pairs]
    medians = {}
    for size, runs in RUNS.items():
        loads = [
            bare_workload(who.open(its.manifest.preprocessing, size), size) for who, its in pairs
        ]
        rounds = list(time_in_turns(loads, runs, per_turn=min(4, runs // 2)))
        medians[size] = np.median(np.concatenate(rounds, axis=1), axis=1)
        del loads
    return [
        Row(who, cost, 100 * float(right.mean()), *paired_drop(hits[0], right), one, 8000 / eight)
        for (who, cost), right, one, eight in zip(made, hits, *medians.values(), strict=True)
    ]


def _as_artifact(who: Contender, original: Artifact) -> Artifact:
    """Another tool's file gets the original's labels and preprocessing."""
    file, known = Path(who.file), original.manifest
    if file.name == ONNXRUNTIME.model_file:
        return open_artifact(file.parent)
    changes = {
        "model_file": file.name,
        "hashes": {file.name: file_sha256(file)},
        "preprocessing": known.preprocessing.at_size(who.side, who.side),
        "deployment": Deployment(who.engine, "bf16" if who.engine == "openvino" else "fp32"),
    }
    return replace(original, folder=file.parent, manifest=known.model_copy(update=changes))


def _answers(who: Contender, artifact: Artifact, images: list) -> np.ndarray:
    if who.engine == IN_PYTORCH:
        return _in_pytorch(who, artifact, images)
    with open_harness(find_target(who.engine), THREADS) as harness:
        return tallies_of(who.name, artifact, images, harness)["best"][:, 0]


def _in_pytorch(who: Contender, artifact: Artifact, images: list) -> np.ndarray:
    """In batches, as it unpacks its weights at every call."""
    preprocessing, paths = artifact.manifest.preprocessing, [each.path for each in images]

    def score() -> list[int]:
        runner, answers = who.open(preprocessing, BATCH), []
        for start in track(range(0, len(paths), BATCH), f"Scoring {who.name}", "batches"):
            pixels = np.stack([preprocessing.load(path) for path in paths[start : start + BATCH]])
            answers += runner(pixels).argmax(1).tolist()
        return answers

    inputs = artifact.manifest.hashes, [each.digest for each in images]
    return np.array(cached("peer", inputs, list[int], score))


def goals(rows: list[Row], peer: Row, minutes: float) -> dict[str, bool]:
    small = next(row for row in rows if row.who.name.startswith("small"))
    met = {
        "small's accuracy": small.drop <= SMALL_DROP,
        "small's size": small.who.megabytes <= SMALL_SHARE * rows[0].who.megabytes,
    }
    for row in (row for row in rows if row.who.kind == "vitedge" and row.who.budget):
        budget, predicted = row.who.budget, prediction(Path(row.who.file).parents[1])
        baselines = [each for each in rows if each.who.kind == "by hand" and each.drop <= budget]
        own = {
            "accuracy": round(row.drop, 6) <= budget,
            "speed": peer.milliseconds / row.milliseconds >= GOALS[budget],
            "ahead of by hand": all(row.milliseconds < each.milliseconds for each in baselines),
            "prediction": abs(predicted - 1) <= LATENCY_ERROR,
            "time": row.cost.seconds <= 60 * minutes,
            "memory": row.cost.peak_gb < MAX_GB,
        }
        met |= {f"{row.who.name}: {what}": own[what] for what in own}
    return met


def prediction(run: Path) -> float:
    """Predicted over measured latency, both as shares of the uncut model's, timed in turns with it.

    A shared machine's own pace moves by more than the table's error, so it is divided out.
    """
    results, original = vitedge.load_results(run), load_model(run / "variants" / "original")
    winner, uncut = results.search.winner.latency_ms, results.search.front[0].latency_ms
    with (
        open_harness(find_target(results.target), THREADS) as harness,
        TemporaryDirectory() as scratch,
    ):
        sampler = LatencySampler(original.card, harness)
        in_int8 = sampler.random_model(sampler.in_int8(original.network.structure))
        whole = written(in_int8, harness.target, Path(scratch, "whole"))
        models = [harness.place("winner", open_artifact(run / "bundle")), harness.placed(whole)]
        ours, theirs = sampler.harness.median_ms(models, RUNS[1])
    raw = winner / results.variant("search").latency_ms.p50
    share = winner / uncut / (ours / theirs)
    print(f"{run.name}: predicted {share:.2f}x its latency, or {raw:.2f}x with the drift.")
    return share


def print_table(rows: list[Row], peer: Row) -> None:
    headings = ["Model", "Against the peer", "Top-1", "Drop (95% interval)", "p50 ms"]
    headings += ["Images/s at batch 8", "File MB", "Making: minutes", "GB"]
    cells = [
        [
            row.who.name,
            f"{peer.milliseconds / row.milliseconds:.2f}x",
            f"{row.top1:.2f}",
            "{:.2f} ({:.2f} to {:.2f})".format(row.drop, *row.interval) * (row is not rows[0]),
            *(f"{each:.1f}" for each in (row.milliseconds, row.throughput, row.who.megabytes)),
            *(f"{each:.1f}" for each in (row.cost.seconds / 60, row.cost.peak_gb)),
        ]
        for row in rows
    ]
    print_markdown(headings, cells)


def plot(rows: list[Row], peer: Row, file: Path) -> None:
    """Points are numbered, as their names would overlap. A model that collapsed is only listed."""
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="Speed against the peer", ylabel="Top-1 in %")
    lowest = rows[0].top1 - 4
    for number, row in enumerate(rows, start=1):
        (colour, shape), point = (
            STYLES[row.who.kind],
            (peer.milliseconds / row.milliseconds, row.top1),
        )
        label = f"{number}  {row.who.name}" + f": {row.top1:.1f}%" * (row.top1 < lowest)
        axes.vlines(point[0], *(rows[0].top1 - np.array(row.interval)), color=colour, alpha=0.3)
        axes.plot(*point, shape, color=colour, label=label)
        axes.annotate(str(number), point, (4, 4), textcoords="offset points", fontsize=8)
    for budget in GOALS:
        axes.axhline(rows[0].top1 - budget, color="#999999", linestyle="--", linewidth=0.8)
    axes.set(xlim=(0, None), ylim=(lowest, rows[0].top1 + 1.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    sys.exit(main())
