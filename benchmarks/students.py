"""Searches of ViT-B with students and cascades, against its stock INT8 forms, timed in one run.

It needs `pip install '.[peers]'`, keeps the searches that --out has finished, and exits 1 if a goal
is missed. Each search starts from an empty cache.
"""

import json
import os
import shutil
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from common import MODEL, THREADS, Cost, alone, data_options, print_markdown, report_goals
from contenders import Workshop

import vitedge
from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw, scoring_images
from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.deploy.harness import Harness, cpu_harness
from vitedge.measure.results import Variant
from vitedge.measure.scoring import tallies_of
from vitedge.measure.timing import Traffic
from vitedge.report.cells import describe_conditions
from vitedge.runtime.backends import load_backend
from vitedge.runtime.composition import compose
from vitedge.runtime.device.timing import Workload, time_in_turns, workload_of

RUNS, MAX_GB = 200, 6
HEADINGS = ["Search", "Model", "Weights", "Against the peer", "ms", "Passed on", "Worst ms"]
HEADINGS += ["Drop (95% interval)", "Minutes", "Peak GB"]


@dataclass(frozen=True)
class Search:
    """`goals` are speeds against the peer: of one model, and then of a cascade if it has one.

    It is given a `time_budget` in minutes, and may take `minutes`.
    """

    data: str
    calibration: str
    goals: tuple[float, ...]
    students: str = "auto"
    max_drop: float = 1
    time_budget: float = 30
    minutes: float = 45


IMAGENET = "imagenet-val", "imagenet-calibration"
SEARCHES = {
    "caltech": Search("caltech", "caltech-unlabelled", (5, 9)),
    "imagenet": Search(*IMAGENET, (3.8, 6.5)),
    "own-weights": Search(*IMAGENET, (1.7, 2.1), "none", time_budget=45),
    "own-weights-2": Search(*IMAGENET, (2.0,), "none", max_drop=2, time_budget=45, minutes=90),
}


def main() -> int:
    parser = data_options(__doc__)
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    given = parser.parse_args()
    (out := given.out.resolve()).mkdir(parents=True, exist_ok=True)
    costs = {name: searched(name, given.data, out) for name in given.searches}
    found = [
        (name, variant)
        for name in costs
        for variant in vitedge.load_results(out / name).variants[::-1]
        if variant.role == "compressed"
    ]
    peers, times = timed(found, given.data, out)
    peer_ms, rows, goals = min(peers.values()), [], {}
    for (name, variant), ms in zip(found, times, strict=True):
        search, cost = SEARCHES[name], costs[name]
        rows.append([name, *cells(variant, ms, peer_ms), *cost_cells(cost)])
        what = f"{name}, {'cascade' if variant.cascade else 'one model'}"
        goals[f"{what}: accuracy"] = round(variant.drop, 6) <= search.max_drop
        # Where no cascade won, the one model is held to both goals.
        goal = search.goals[-1 if variant.name == "search" else 0]
        goals[f"{what}: {goal:g}x"] = peer_ms / ms >= goal
        goals[f"{name}: time"] = cost.seconds <= 60 * search.minutes
        goals[f"{name}: memory"] = cost.peak_gb <= MAX_GB
    print_markdown(HEADINGS, rows)
    print("\n" + " ".join(f"{name} takes {ms:.1f} ms." for name, ms in peers.items()))
    print(describe_conditions(cpu_harness(THREADS).conditions, 1))
    return report_goals(goals)


def searched(name: str, data: Path, out: Path) -> Cost:
    record = out / f"{name}.json"
    if not record.exists():
        for folder in (out / name, out / f"{name}-cache"):
            shutil.rmtree(folder, ignore_errors=True)
        record.write_text(json.dumps(asdict(alone(_search, name, data, out)[1])))
    return Cost(**json.loads(record.read_text()))


def _search(name: str, data: Path, out: Path) -> None:
    os.environ["VITEDGE_CACHE"], search = str(out / f"{name}-cache"), SEARCHES[name]
    vitedge.search(
        MODEL,
        data / search.data,
        out / name,
        calibration=data / search.calibration,
        max_drop=search.max_drop,
        students=[search.students],
        cascade=len(search.goals) > 1,
        time_budget=search.time_budget,
        threads=THREADS,
    )


def timed(
    found: list[tuple[str, Variant]], data: Path, out: Path
) -> tuple[dict[str, float], list[float]]:
    """The stock models' medians by name, and ours: a cascade's is its mean on scoring images."""
    shop = Workshop(MODEL, *(data / folder for folder in IMAGENET), out)
    _, *stock = (who for job in ("original", "dynamic", "nncf") for who, _ in shop.made(job))
    framing = open_artifact(out / "original" / "bundle").manifest.preprocessing
    loads, harness = [workload_of(who.open(framing, 1), 1) for who in stock], cpu_harness(THREADS)
    for name, variant in found:
        images = draw(scoring_images(data / SEARCHES[name].data), None)
        loads.append(_workload(open_artifact(out / name / variant.bundle), images, harness))
    samples = np.concatenate(list(time_in_turns(loads, RUNS)), axis=1)
    peers = {who.name: float(np.median(times)) for who, times in zip(stock, samples, strict=False)}
    ours = zip(found, samples[len(stock) :], strict=True)
    return peers, [times.mean() if each.cascade else np.median(times) for (_, each), times in ours]


def _workload(artifact: Artifact, images: list[ImageFile], harness: Harness) -> Workload:
    backend, timed_on = load_backend(harness.engine), None
    if artifact.inner:
        traffic = Traffic.of(images, tallies_of("the cascade", artifact, images, harness))
        timed_on = traffic.timed_on(RUNS, harness)
    loaded = compose(harness.as_run("", artifact), lambda part: backend.open(part, THREADS, 1))
    return workload_of(loaded, 1, timed_on)


def cells(variant: Variant, ms: float, peer_ms: float) -> list[str]:
    cascade = variant.cascade
    return [
        "Cascade" if cascade else "One model",
        f"{cascade.quick_source}, then {variant.source}" if cascade else variant.source,
        f"{peer_ms / ms:.2f}x",
        f"{ms:.1f}",
        *([f"{cascade.passed_on:.0%}", f"{cascade.worst_ms:.1f}"] if cascade else ["", ""]),
        "{:.2f} ({:.2f} to {:.2f})".format(variant.drop, *variant.drop_ci),
    ]


def cost_cells(cost: Cost) -> list[str]:
    return [f"{cost.seconds / 60:.1f}", f"{cost.peak_gb:.1f}"]


if __name__ == "__main__":
    sys.exit(main())
