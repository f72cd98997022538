"""What the benchmarks share: their options, and building an artifact in a process of its own."""

import argparse
import json
import logging
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import vitedge
from vitedge.commands.flow import keep_freed_memory
from vitedge.pipeline.build import build_bundle
from vitedge.runtime.backends import GPU_WARMUP_SECONDS, Runner
from vitedge.runtime.backends.tensorrt_build import TrtexecRunner
from vitedge.runtime.device.sensors import peak_memory_bytes
from vitedge.runtime.device.timing import TrtexecWorkload, Workload
from vitedge.support import defaults
from vitedge.training.problem import Problem

MODEL = "google/vit-base-patch16-224"
THREADS = 2


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_gb: float


def options(description: str) -> argparse.ArgumentParser:
    parser = _parser(description)
    parser.add_argument("--model", default=MODEL, help="a Hugging Face id or folder")
    parser.add_argument("--calibration", type=Path, required=True)
    return parser


def data_options(description: str) -> argparse.ArgumentParser:
    parser = _parser(description)
    parser.add_argument("--data", type=Path, required=True, help="the folder of all the data sets")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    return parser


def _show_progress() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("vitedge").setLevel(logging.INFO)


def _parser(description: str) -> argparse.ArgumentParser:
    _show_progress()
    return argparse.ArgumentParser(description=description)


def report_goals(goals: dict[str, bool]) -> int:
    """Give the exit code."""
    missed = [name for name, is_met in goals.items() if not is_met]
    print(f"Missed: {', '.join(missed)}." if missed else "Every goal is met.")
    return bool(missed)


def build_alone(
    model: str, recipe: str, calibration: Path, bundle: Path, target: str = defaults.TARGET
) -> Cost:
    """The whole cost of making a bundle: start-up, loading, the passes, export and its checks."""
    return alone(_build, model, recipe, calibration, bundle, target)[1]


def made(run: Path, command: str, model: object, data: Path, **options: object) -> Cost:
    """What that command cost in a process of its own. A run that has finished is kept."""
    if not (record := run.with_suffix(".json")).exists():
        job = partial(_run, command, model, data, run, threads=THREADS, **options)
        run.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(asdict(alone(job)[1])))
    return Cost(**json.loads(record.read_text()))


def _run(command: str, *arguments: object, **options: object) -> None:
    getattr(vitedge, command)(*arguments, **options)


def alone(job: Callable, *arguments: object) -> tuple[Any, Cost]:
    """What `job` gives in a fresh process, and what that cost."""
    started = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        found, peak = process.submit(_with_peak, job, *arguments).result()
    return found, Cost(time.perf_counter() - started, peak / 1e9)


def _with_peak(job: Callable, *arguments: object) -> tuple[Any, int]:
    _show_progress()
    keep_freed_memory()
    return job(*arguments), peak_memory_bytes()


def _build(model: str, recipe: str, calibration: Path, bundle: Path, target: str) -> None:
    from vitedge.data.folders import unlabelled_images
    from vitedge.deploy.targets import find_target
    from vitedge.models.loading import load_model
    from vitedge.pipeline.recipe import load_recipe

    images = unlabelled_images(calibration)
    build_bundle(
        Problem(images, find_target(target)), load_model(model), load_recipe(recipe), bundle
    )


def bare_workload(runner: Runner, batch_size: int) -> Workload | TrtexecWorkload:
    """For a runner with no bundle around it. It is timed on noise, so it needs no preprocessing."""
    if isinstance(runner, TrtexecRunner):
        return TrtexecWorkload(runner)
    run = partial(runner, runner.sample_input(batch_size))
    return Workload(run, GPU_WARMUP_SECONDS if runner.on_gpu else 0)


def print_markdown(headings: list[str], rows: list[list[str]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(row)} |")
