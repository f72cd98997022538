"""How much training wins back: `distill` after the recipe `fast`, or `qat` after 4-bit weights.

Both learn from the calibration photos, without their labels. It exits 1 if a goal is missed.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import MODEL, THREADS, data_options, print_markdown, report_goals
from natural_task import write_natural_task

import vitedge
from vitedge.commands.flow import keep_freed_memory
from vitedge.data.roles import Split, draw, split_images
from vitedge.deploy.harness import cpu_harness
from vitedge.measure.scoring import tallies_of
from vitedge.models.loading import load_model
from vitedge.passes.teach import Distill
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import Recipe, load_recipe
from vitedge.tasks.figures import paired_drop
from vitedge.training.features import logits_of
from vitedge.training.problem import Problem, Workspace

# ViT-B would take hours of this on a CPU. A smaller ViT also suffers more from 4 bits.
SMALL_MODEL, SMALL_SIZE = "facebook/dinov2-small", 140


def main() -> int:
    parser = data_options(__doc__)
    parser.add_argument("method", choices=["distill", "qat"])
    parser.add_argument("--epochs", type=int, help="in place of the default")
    given = parser.parse_args()
    keep_freed_memory()
    settings = {"epochs": given.epochs} if given.epochs else {}
    method = distill if given.method == "distill" else qat
    return report_goals(method(given.data, given.out, settings))


def distill(data: Path, out: Path, settings: dict[str, int]) -> dict[str, bool]:
    split = split_images(data / "imagenet-val", data / "imagenet-calibration")
    fast = load_recipe("fast")
    *cuts, quantize = fast.passes
    taught = replace(fast, name="fast-distilled", passes=(*cuts, Distill(**settings), quantize))
    (original, before, after), minutes = _compare(MODEL, fast, taught, split, out)
    return {"a quarter won back": after - before >= (original - before) / 4, "time": minutes <= 60}


def qat(data: Path, out: Path, settings: dict[str, int]) -> dict[str, bool]:
    photos, model = write_natural_task(data, out / "photos"), out / "tuned"
    vitedge.finetune(SMALL_MODEL, photos, model, mode="probe", size=SMALL_SIZE, threads=THREADS)
    split, recipe = split_images(photos, data / "imagenet-calibration"), load_recipe("qat")
    quantize, training = recipe.passes
    rounded = replace(recipe, name="ptq", passes=(quantize,))
    recipe = replace(recipe, passes=(quantize, training.model_copy(update=settings)))
    (original, before, after), _ = _compare(model, rounded, recipe, split, out)
    trained = load_model(out / recipe.name)
    right = logits_of(trained, split.score).argmax(1).numpy() == trained.card.truth(split.score)
    in_pytorch = 100 * float(right.mean())
    print(f"The trained model scores {in_pytorch:.2f} in PyTorch.")
    return {
        "rounding loses 3 points": original - before >= 3,
        "half won back": after - before >= (original - before) / 2,
        "the file is as good": abs(after - in_pytorch) <= 0.5,
    }


def _compare(
    model: str | Path, plain: Recipe, trained: Recipe, split: Split, out: Path
) -> tuple[list[float], float]:
    """The top-1 of the original and of each recipe's file, and the minutes that the last took."""
    harness, images = cpu_harness(THREADS), draw(split.score, None)
    workspace = Workspace(out / "curves", out / "training")
    rows, scores, answers, hits = [], [], [], []
    for recipe in (Recipe("original"), plain, trained):
        started = time.perf_counter()
        built = build_bundle(
            Problem(split.fit, harness.target, workspace=workspace),
            load_model(model),
            recipe,
            out / recipe.name,
        )
        minutes = (time.perf_counter() - started) / 60
        truth = built.manifest.truth(images)
        best = tallies_of(recipe.name, built, images, harness)["best"]
        answers.append(best[:, 0])
        hits.append(best[:, 0] == truth)
        scores.append(100 * float(hits[-1].mean()))
        agrees = 100 * np.mean(answers[-1] == answers[0])
        figures = scores[-1], agrees, built.model_file.stat().st_size / 1e6, minutes
        rows.append([recipe.name, _drop(hits[0], hits[-1]), *(f"{x:.2f}" for x in figures)])
    print_markdown(["model", "drop", "top-1", "agrees %", "file MB", "build minutes"], rows)
    print(f"\n{len(images)} images. Training wins back {_drop(hits[2], hits[1])} points.")
    return scores, minutes


def _drop(reference: np.ndarray, right: np.ndarray) -> str:
    points, (low, high) = paired_drop(reference, right)
    return f"{points:.2f} ({low:.2f} to {high:.2f})"


if __name__ == "__main__":
    sys.exit(main())
