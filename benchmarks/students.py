"""A finished search's models against the stock INT8 forms of its original, timed in one run.

It needs `pip install '.[peers]'`, and resumes from --out. A cascade's time is its mean on --data.
"""

from pathlib import Path

import numpy as np
from common import THREADS, options, print_markdown
from contenders import Workshop

import vitedge
from vitedge.data.roles import draw, scoring_images
from vitedge.export.artifact import Artifact, open_artifact
from vitedge.measure.cascades import Traffic
from vitedge.measure.scoring import answers_of
from vitedge.report.cells import describe_conditions
from vitedge.runtime.backends.registry import find_backend
from vitedge.runtime.deployable import Deployable
from vitedge.runtime.device.timing import Workload, cascade_workload, time_in_turns, workload_of
from vitedge.runtime.inference.stages import Stages
from vitedge.targets import find_target
from vitedge.targets.harness import Harness, open_harness

RUNS = 200


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("run", type=Path, help="the --out of `vitedge search`")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    shop = Workshop(given.model, given.data, given.calibration, given.out.resolve())
    _, *peers = (who for job in ("original", "dynamic", "nncf") for who, _ in shop.made(job))
    results, images = vitedge.load_results(given.run), draw(scoring_images(given.data), None)
    found = [each for each in results.variants if each.role == "compressed"]
    framing = open_artifact(shop.out / "original" / "bundle").manifest.preprocessing
    loads = [workload_of(peer.open(framing, 1), 1) for peer in peers]
    with open_harness(find_target(results.target), THREADS) as harness:
        loads += [
            _workload(open_artifact(given.run / each.bundle), images, harness) for each in found
        ]
        samples = np.concatenate(list(time_in_turns(loads, RUNS)), axis=1)
        where = describe_conditions(harness.conditions, 1)
    stock = np.median(samples[: len(peers)], axis=1)
    rows = [
        [who.name, "", "", f"{ms:.1f}", f"{stock.min() / ms:.2f}x"]
        for who, ms in zip(peers, stock, strict=True)
    ]
    for variant, times in zip(found, samples[len(peers) :], strict=True):
        ms = times.mean() if variant.cascade else np.median(times)
        drop = "{:.2f} ({:.2f} to {:.2f})".format(variant.drop, *variant.drop_ci)
        rows.append(
            [variant.name, f"{variant.top1:.2f}", drop, f"{ms:.1f}", f"{stock.min() / ms:.2f}x"]
        )
    print_markdown(["Model", "Top-1", "Drop (95% interval)", "ms", "Against the peer"], rows)
    print(f"\n{where}")


def _workload(artifact: Artifact, images: list, harness: Harness) -> Workload:
    backend, model = find_backend(harness.engine), Deployable.from_dict(harness.place("", artifact))
    stages = Stages(model, lambda stage: backend.open(stage, THREADS, 1))
    if not model.cascade:
        return workload_of(stages.runners[0], 1)
    traffic = Traffic.of(images, answers_of("the cascade", artifact, images, harness))
    return cascade_workload(stages, traffic.timed_on(RUNS, harness))


if __name__ == "__main__":
    main()
