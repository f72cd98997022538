"""MobileNetV3 and EfficientNet in INT8, beside NNCF and ONNX Runtime's static quantizer.

It needs `pip install '.[peers]'`, resumes from --out, and exits 1 if a goal is missed.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import stock_tools
from common import (
    THREADS,
    alone,
    bare_workload,
    build_alone,
    data_options,
    print_markdown,
    report_goals,
)
from contenders import Contender
from scipy.special import log_softmax

import vitedge
from vitedge.data.folders import labelled_images, unlabelled_images
from vitedge.data.roles import draw
from vitedge.deploy.artifact import open_artifact
from vitedge.deploy.harness import cpu_harness
from vitedge.models.loading import load_model
from vitedge.report.cells import describe_conditions
from vitedge.runtime.backends import Runner
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.device.timing import time_in_turns
from vitedge.support.messages import track
from vitedge.tasks.figures import paired_drop

MODELS = ("mobilenetv3_large_100", "efficientnet_b0")
ORT, OPENVINO, TENSORRT = "onnxruntime", "openvino", "jetson-orin-nano"
FLOAT, STOCK, NNCF, NNCF_MIXED = "FP32", "ONNX Runtime, static", "NNCF", "NNCF, mixed"
MAX_DROP = {ORT: 1.0, OPENVINO: 1.0, TENSORRT: 1.5}
LEAST_SPEED_AGAINST_NNCF, MAX_MINUTES = 0.97, 5
RUNS = 600


@dataclass(frozen=True)
class Row:
    top1: float
    drop: float
    interval: tuple[float, float]
    divergence: float
    milliseconds: float | None
    megabytes: float
    minutes: float


def main() -> int:
    parser = data_options(__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    given, goals = parser.parse_args(), {}
    for model in given.models:
        folder = given.out.resolve() / model
        rows = measure(make(model, given.data / "imagenet-calibration", folder), given.data, folder)
        print(f"\n{model}\n")
        print_table(rows)
        goals |= {f"{model}: {name}": is_met for name, is_met in goals_of(rows).items()}
    print(f"\n{describe_conditions(cpu_harness(THREADS).conditions, 1)}")
    return report_goals(goals)


def make(model: str, calibration: Path, folder: Path) -> dict[Contender, float]:
    """Each, with the minutes that it took. What an earlier run made keeps the time that it had."""
    vitedge.export_model(model, folder / "float")
    original, made = open_artifact(folder / "float" / "bundle"), {}
    side = original.manifest.preprocessing.size[0]

    def add(name: str, kind: str, file: Path, engine: str, job: Callable | None) -> None:
        record = folder / f"{name}, {engine}.json"
        if job and not record.exists():
            record.write_text(json.dumps(job().seconds / 60))
        minutes = json.loads(record.read_text()) if job else 0
        made[Contender(name, kind, str(file), engine, side)] = minutes

    def stock(name: str, write: Callable, file: Path, engine: str) -> None:
        add(name, "stock", file, engine, lambda: alone(_stock, write, model, calibration, file)[1])

    for engine in (ORT, OPENVINO):
        add(FLOAT, "float", original.model_file, engine, None)
    stock(STOCK, stock_tools.write_static_cnn, folder / "static.onnx", ORT)
    for name, preset in ((NNCF, "performance"), (NNCF_MIXED, "mixed")):
        write = partial(stock_tools.write_nncf_cnn, preset=preset)
        stock(name, write, folder / f"{preset}.xml", OPENVINO)
    for target in MAX_DROP:
        build = partial(build_alone, model, "int8", calibration, folder / target, target)
        add("vitedge", "vitedge", folder / target / "model.onnx", target, build)
    return made


def _stock(write: Callable, name: str, calibration: Path, file: Path) -> None:
    """From PyTorch's own export, at the batch size that is timed."""
    model, float_file = load_model(name), file.with_name("stock.onnx")
    preprocessing = model.card.preprocessing
    stock_tools.write_float(model.network, preprocessing.size, float_file, any_batch=False)
    write(float_file, file, draw(unlabelled_images(calibration), None), preprocessing)


def measure(made: dict[Contender, float], data: Path, folder: Path) -> dict[tuple[str, str], Row]:
    manifest = open_artifact(folder / "float" / "bundle").manifest
    images, preprocessing = labelled_images(data / "imagenet-val"), manifest.preprocessing
    runners: dict[Contender, Runner] = {
        who: CpuSession(Path(who.file), THREADS, for_gpu=True)
        if who.engine == TENSORRT
        else who.open(preprocessing, 1)
        for who in made
    }
    logits = {who: [] for who in made}
    for image in track(images, "Scoring", "images"):
        pixels = preprocessing.load(image.path)[None]
        for who, runner in runners.items():
            logits[who].append(log_softmax(runner(pixels)[0]))
    timed = [who for who in made if who.engine != TENSORRT]
    rounds = list(time_in_turns([bare_workload(runners[who], 1) for who in timed], RUNS))
    medians = dict(zip(timed, np.median(np.concatenate(rounds, axis=1), axis=1), strict=True))
    truth, exact, rows = manifest.truth(images), np.array(next(iter(logits.values()))), {}
    for who, minutes in made.items():
        hits = np.argmax(logits[who], 1) == truth
        rows[who.name, who.engine] = Row(
            100 * hits.mean(),
            *paired_drop(exact.argmax(1) == truth, hits),
            (np.exp(exact) * (exact - logits[who])).sum(1).mean(),
            medians.get(who),
            who.megabytes,
            minutes,
        )
    return rows


def goals_of(rows: dict[tuple[str, str], Row]) -> dict[str, bool]:
    """NNCF is held to the better of its two presets, for accuracy and for speed apart."""
    ours = {target: rows["vitedge", target] for target in MAX_DROP}
    nncf = rows[NNCF, OPENVINO], rows[NNCF_MIXED, OPENVINO]
    speed = min(each.milliseconds for each in nncf) / ours[OPENVINO].milliseconds
    return {
        **{f"drop on {at}": round(ours[at].drop, 6) <= most for at, most in MAX_DROP.items()},
        "drop against NNCF": all(round(ours[OPENVINO].drop - x.drop, 6) <= 0 for x in nncf),
        "speed against NNCF": speed >= LEAST_SPEED_AGAINST_NNCF,
        "speed against float": ours[ORT].milliseconds <= rows[FLOAT, ORT].milliseconds,
        "speed against stock": ours[ORT].milliseconds <= rows[STOCK, ORT].milliseconds,
        "time": all(each.minutes <= MAX_MINUTES for each in ours.values()),
    }


def print_table(rows: dict[tuple[str, str], Row]) -> None:
    headings = ["Target", "Made by", "Top-1", "Drop (95% interval)", "KL", "p50 ms", "File MB"]
    cells = [
        [
            target,
            name,
            f"{row.top1:.2f}",
            "{:.2f} ({:.2f} to {:.2f})".format(row.drop, *row.interval) * (name != FLOAT),
            f"{row.divergence:.3f}" * (name != FLOAT),
            f"{row.milliseconds:.2f}" if row.milliseconds else "",
            f"{row.megabytes:.1f}",
            f"{row.minutes:.1f}" * (name != FLOAT),
        ]
        for target in MAX_DROP
        for (name, engine), row in rows.items()
        if engine == target
    ]
    print_markdown([*headings, "Minutes to make"], cells)


if __name__ == "__main__":
    sys.exit(main())
