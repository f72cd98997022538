"""Checking a device against the inputs and outputs that a bundle stores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

import numpy as np

from .backends import Runner
from .deployable import Deployable
from .errors import BuildError, InputError, VitedgeError
from .manifest import MAP_NAME, NOVELTY_NAME

IMAGE, PIXELS, LOGITS = "{}.png", "{}.pixels.f32", "{}.logits.f32"
NOVELTIES = "novelty.f32"
STORED_TYPE = "<f4"
# Two engines that round a value to different sides drift apart by as much as rounding itself costs.
TOLERANCES = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.25, "int8": 0.25, "int4": 0.25, "fp8": 0.25}
# Pillow's versions may resize differently by one level of 255.
PIXEL_LEVELS = 1.5
# A novelty is a small distance over a small threshold, and so moves more than logits do.
NOVELTY_TOLERANCE = 0.5


@dataclass(frozen=True)
class Outcome:
    """`pixel_levels` is the largest difference in preprocessing, out of 255."""

    images: int
    pixel_levels: float
    logit_distance: float
    tolerance: float


def logit_distance(found: np.ndarray, expected: np.ndarray) -> float:
    """The median image's relative error.

    A near tie between two tokens can fall either way on one image; a fault shows on them all.
    """
    if found.shape != expected.shape or not np.isfinite(found).all():
        return float("inf")
    found, expected = (each.reshape(len(each), -1) for each in (found, expected))
    # A lone logit may well be near 0, where no error would be small beside it.
    norms = np.maximum(np.linalg.norm(expected, axis=1), 1 if expected.shape[1] == 1 else 1e-9)
    distances = np.linalg.norm(found - expected, axis=1) / norms
    return float(np.sort(distances)[(len(distances) - 1) // 2])


def tested(outputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """The one that is stored: a map, which tells more than its score, or else the first."""
    return outputs.get(MAP_NAME, next(iter(outputs.values())))


def run_self_test(model: Deployable, runner: Runner, batch_size: int = 1) -> Outcome:
    """The engine gets the stored pixels, so that a fault is traced to it or to preprocessing."""
    numbers = [name[:-4] for name in sorted(model.self_test) if name.endswith(".png")]
    if not numbers:
        raise InputError(f"{model.name} stores no self-test. Run `vitedge export` on it.")
    files, preprocessing = model.self_test, model.preprocessing
    levels, found, expected, novelties = [], [], [], []
    for number in numbers:
        pixels = np.fromfile(files[PIXELS.format(number)], STORED_TYPE)
        pixels = pixels.reshape(1, 3, *preprocessing.size)
        ours = (each.load(files[IMAGE.format(number)]) for each in preprocessing.on_any_pillow())
        apart = (np.abs(each - pixels[0]).max(axis=(1, 2)) * preprocessing.std for each in ours)
        levels.append(255 * min(float(each.max()) for each in apart))
        outputs = runner.outputs(pixels.repeat(batch_size, axis=0))
        found.append(tested(outputs)[-1].ravel())
        novelties += [outputs[NOVELTY_NAME][-1]] if NOVELTY_NAME in outputs else []
        expected.append(np.fromfile(files[LOGITS.format(number)], STORED_TYPE))
    distance = logit_distance(np.stack(found), np.stack(expected))
    outcome = Outcome(len(numbers), max(levels), distance, TOLERANCES[model.precision])
    _require_pass(model, outcome)
    if novelties:
        _require_novelties(model, np.stack(novelties))
    return outcome


def _require_pass(model: Deployable, outcome: Outcome) -> None:
    if outcome.pixel_levels > PIXEL_LEVELS:
        raise VitedgeError(
            f"The self-test of {model.name} failed: preprocessing here differs by "
            f"{outcome.pixel_levels:.0f} levels of 255. Install a stock Pillow."
        )
    if outcome.logit_distance > outcome.tolerance:
        gap = f"{outcome.logit_distance:.0%} from the stored ones"
        in_half = model.deployment.float_precision != "fp32"
        hint = " Half precision may overflow: try --precision fp32." if in_half else ""
        raise BuildError(
            f"The self-test of {model.name} failed: its logits are "
            f"{gap if np.isfinite(outcome.logit_distance) else 'not finite'}, and "
            f"{outcome.tolerance:.0%} is allowed. Upgrade the engine.{hint}"
        )


def _require_novelties(model: Deployable, found: np.ndarray) -> None:
    expected = np.fromfile(model.self_test[NOVELTIES], STORED_TYPE)[:, None]
    if logit_distance(found, expected) > NOVELTY_TOLERANCE:
        raise BuildError(
            f"The self-test of {model.name} failed: its novelties are not the stored ones, so it "
            "would misjudge unknown images. Upgrade the engine, or try --precision fp32."
        )
