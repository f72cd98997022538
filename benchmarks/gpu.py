"""Each GPU target that works here, beside eager FP16 PyTorch, timed in turns in one run.

All include the copies to and from the GPU. The `jetson` rows need --calibration.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from common import MODEL, bare_workload, print_markdown
from transformers import AutoModelForImageClassification

from vitedge.data.folders import unlabelled_images
from vitedge.deploy.harness import open_harness
from vitedge.deploy.targets import find_target
from vitedge.models.loading import load_model
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import Recipe, load_recipe
from vitedge.runtime.backends import Runner, load_backend
from vitedge.runtime.device.timing import GPU_RUNS_PER_TURN, time_in_turns
from vitedge.support.messages import VitedgeError
from vitedge.training.problem import Problem

TARGETS = ("cuda", "torch-tensorrt", "tensorrt", "onnxruntime-cuda", "onnxruntime-tensorrt")
RUNS = 200


class Eager(Runner):
    """The source library's own model."""

    on_gpu = True

    def __init__(self, name: str) -> None:
        self._model = AutoModelForImageClassification.from_pretrained(name).eval().half().cuda()
        self.image_size = (self._model.config.image_size,) * 2

    @torch.inference_mode()
    def outputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "logits": self._model(torch.from_numpy(pixels).cuda().half())
            .logits.float()
            .cpu()
            .numpy()
        }


def runners_of(name: str, given: argparse.Namespace, folder: Path) -> Iterator[tuple[str, Runner]]:
    images = unlabelled_images(given.calibration) if given.calibration else []
    with open_harness(find_target(name)) as harness:
        recipes = [Recipe("original"), load_recipe("gpu")]
        recipes += [load_recipe("jetson")] if images and "int8" in harness.target.precisions else []
        for recipe in recipes:
            row = f"{name}, {recipe.name}"
            artifact = build_bundle(
                Problem(images, harness.target), load_model(given.model), recipe, folder / row
            )
            yield (
                row,
                load_backend(find_target(name).engine).open(
                    harness.as_run(row, artifact), None, given.batch_size
                ),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hugging Face id or folder")
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--batch-size", type=int, default=1)
    given = parser.parse_args()
    if not torch.cuda.is_available():
        print("Skipped: PyTorch sees no NVIDIA GPU.")
        return
    runners = {"eager FP16": Eager(given.model)}
    with tempfile.TemporaryDirectory() as scratch:
        for name in TARGETS:
            try:
                runners.update(runners_of(name, given, Path(scratch)))
            except VitedgeError as error:
                print(f"Skipped {name}: {error}")
        workloads = [bare_workload(runner, given.batch_size) for runner in runners.values()]
        rounds = list(time_in_turns(workloads, RUNS, per_turn=GPU_RUNS_PER_TURN))
    medians = [statistics.median(np.concatenate(turns)) for turns in zip(*rounds, strict=True)]
    rows = [
        [name, f"{median:.2f}", f"{medians[0] / median:.2f}x"]
        for name, median in zip(runners, medians, strict=True)
    ]
    print_markdown(["model", "p50 ms", "against eager"], rows)
    print(f"\n{torch.cuda.get_device_name()}, batch {given.batch_size}.")


if __name__ == "__main__":
    main()
