"""Searches of ViT-B with students and cascades, against its stock INT8 forms, timed in one run.

It needs `pip install '.[peers]'`, keeps the searches that --out has finished, and exits 1 if a goal
is missed. Each search starts from an empty cache.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from common import (
    MODEL,
    THREADS,
    Cost,
    alone,
    bare_workload,
    data_options,
    print_markdown,
    report_goals,
)
from contenders import Workshop
from natural_task import (
    write_caltech_groups,
    write_caltech_photos,
    write_natural_task,
    write_street_crops,
)

import vitedge
from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw, scoring_images
from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.deploy.harness import Harness, cpu_harness
from vitedge.measure.results import Variant
from vitedge.measure.scoring import tallies_of
from vitedge.measure.timing import Traffic
from vitedge.models.loading import load_model
from vitedge.recipe_search.latency import median_ms
from vitedge.report.cells import describe_conditions
from vitedge.runtime.backends import load_backend
from vitedge.runtime.composition import compose
from vitedge.runtime.device.timing import Workload, time_in_turns, workload_of
from vitedge.runtime.inputs.files import find_inputs

# A folder of the data, or a function that makes one.
Source = str | Callable[[Path, Path], Path]
RUNS, MAX_GB = 200, 6
HEADINGS = ["Search", "Model", "Weights", "Against the peer", "ms", "Passed on", "Worst ms"]
HEADINGS += ["Drop (95% interval)", "Minutes", "Peak GB", "Passes beyond the images"]


@dataclass(frozen=True)
class Search:
    """`goals` are speeds against the peer: of one model, and then of a cascade if it has one.

    It may take `times` as long as the original's passes over the images given and `passes` more.
    """

    data: Source
    calibration: Source | None
    goals: tuple[float, ...]
    model: str = MODEL
    students: str = "auto"
    max_drop: float = 1
    passes: int = 4000
    times: int = 1

    def folders(self, data: Path, out: Path) -> list[Path]:
        """Those of --data and of any --calibration."""
        return [
            data / x if isinstance(x, str) else x(data, out / x.__name__.removeprefix("write_"))
            for x in filter(None, (self.data, self.calibration))
        ]


IMAGENET = "imagenet-val", "imagenet-calibration"
SIGLIP = "google/siglip-base-patch16-224"
SEARCHES = {
    "street-crops": Search(write_street_crops, None, (18, 24)),
    "caltech-groups": Search(write_caltech_groups, None, (18, 24)),
    "imagenet-groups": Search(write_natural_task, None, (18, 24)),
    "steel": Search("steel-defects", None, (80,)),
    "caltech": Search("caltech", "caltech-unlabelled", (6.5, 14)),
    "caltech-capped": Search("caltech", "caltech-unlabelled", (3.25,), passes=1500),
    "imagenet": Search(*IMAGENET, (4.5, 6)),
    "own-weights": Search(*IMAGENET, (1.73,), students="none", times=3),
    "class-names": Search("caltech/val", write_caltech_photos, (5,), SIGLIP, max_drop=2),
}


def main() -> int:
    parser = data_options(__doc__)
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    given = parser.parse_args()
    (out := given.out.resolve()).mkdir(parents=True, exist_ok=True)
    costs = {name: searched(name, given.data, out) for name in given.searches}
    results = {name: vitedge.load_results(out / name) for name in costs}
    found = [
        (name, x) for name in costs for x in results[name].variants[::-1] if x.role == "compressed"
    ]
    peers, times = timed(found, given.data, out)
    peer_ms, rows, goals = min(peers.values()), [], {}
    for (name, variant), ms in zip(found, times, strict=True):
        search, cost = SEARCHES[name], costs[name]
        passes = 1000 * cost.seconds / results[name].variants[0].latency_ms.p50
        beyond = passes / search.times - images_given(search, given.data, out)
        rows.append([name, *cells(variant, ms, peer_ms), *cost_cells(cost), f"{beyond:,.0f}"])
        what = f"{name}, {'cascade' if variant.cascade else 'one model'}"
        goals[f"{what}: accuracy"] = round(variant.drop, 6) <= search.max_drop
        # Where no cascade won, the one model is held to both goals.
        goal = search.goals[-1 if variant.name == "search" else 0]
        goals[f"{what}: {goal:g}x"] = peer_ms / ms >= goal
        goals[f"{name}: time"] = beyond <= search.passes
        goals[f"{name}: memory"] = cost.peak_gb <= MAX_GB
    print_markdown(HEADINGS, rows)
    print("\n" + " ".join(f"{name} takes {ms:.1f} ms." for name, ms in peers.items()))
    print(describe_conditions(cpu_harness(THREADS).conditions, 1))
    return report_goals(goals)


def images_given(search: Search, data: Path, out: Path) -> int:
    return sum(len(find_inputs(folder)) for folder in search.folders(data, out))


def searched(name: str, data: Path, out: Path) -> Cost:
    record = out / f"{name}.json"
    if not record.exists():
        for folder in (out / name, out / f"{name}-cache"):
            shutil.rmtree(folder, ignore_errors=True)
        is_capped = SEARCHES[name].passes != Search.passes
        minutes = alone(_cap_in_minutes, name, data, out)[0] if is_capped else None
        record.write_text(json.dumps(asdict(alone(_search, name, data, out, minutes)[1])))
    return Cost(**json.loads(record.read_text()))


def _cap_in_minutes(name: str, data: Path, out: Path) -> float:
    search = SEARCHES[name]
    # The quickest was the least disturbed, and a slow one would loosen the cap.
    ms = min(median_ms([load_model(search.model)], cpu_harness(THREADS))[0] for _ in range(3))
    return (images_given(search, data, out) + search.passes) * ms / 60_000


def _search(name: str, data: Path, out: Path, minutes: float | None) -> None:
    os.environ["VITEDGE_CACHE"], search = str(out / f"{name}-cache"), SEARCHES[name]
    images, *calibration = search.folders(data, out)
    vitedge.search(
        search.model,
        images,
        out / name,
        calibration=next(iter(calibration), None),
        max_drop=search.max_drop,
        students=[search.students],
        cascade=len(search.goals) > 1,
        time_budget=minutes,
        threads=THREADS,
    )


def timed(
    found: list[tuple[str, Variant]], data: Path, out: Path
) -> tuple[dict[str, float], list[float]]:
    """The stock models' medians by name, and ours: a cascade's is its mean on scoring images."""
    shop = Workshop(MODEL, *(data / folder for folder in IMAGENET), out)
    _, *stock = (who for job in ("original", "dynamic", "nncf") for who, _ in shop.made(job))
    framing = open_artifact(out / "original" / "bundle").manifest.preprocessing
    loads, harness = [bare_workload(who.open(framing, 1), 1) for who in stock], cpu_harness(THREADS)
    for name, variant in found:
        images = draw(scoring_images(SEARCHES[name].folders(data, out)[0]), None)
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
