"""The folder that goes to the device: the ONNX file, what it needs to run, and its checkpoint."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from vitedge.export.artifact import CascadeRecord
from vitedge.export.bundle_files import (
    BundleTarget,
    card_of_a_new_file,
    finish_bundle,
    without_paths,
)
from vitedge.export.linear import FIRST_WITH_8_BITS
from vitedge.export.onnx_file import write_onnx
from vitedge.export.self_test import write_self_test
from vitedge.models.checkpoint import CHECKPOINT_FOLDER, save_checkpoint
from vitedge.models.model import Model
from vitedge.runtime.manifest import (
    MODEL_FILE,
    QUICK_FOLDER,
    SELF_TEST_FOLDER,
)
from vitedge.support.files import staged


def write_bundle(
    model: Model,
    destination: Path,
    target: BundleTarget,
    recipe: dict[str, Any],
    sample: np.ndarray | None = None,
    cascade: tuple[Path, CascadeRecord] | None = None,
) -> None:
    """A `cascade` begins with the finished bundle of its quick stage, which is moved in."""
    with staged(destination) as folder:
        folder.mkdir()
        written = write_onnx(model, folder / MODEL_FILE, sample, target.rules)
        write_self_test(folder / SELF_TEST_FOLDER, model.card.preprocessing, written.engine)
        distance, deployment = written.distance, target.deployment(written.float32_layers)
        if model.scheme and model.scheme.group and model.scheme.bits == 8:
            deployment = replace(deployment, onnxruntime=FIRST_WITH_8_BITS)
        del written  # its engine is as large as the model
        checks = {"logit_distance": distance, **target.check_graph(folder / MODEL_FILE)}
        card = card_of_a_new_file(model.card)
        save_checkpoint(replace(model, card=card), folder / CHECKPOINT_FOLDER)
        if cascade:
            shutil.move(cascade[0], folder / QUICK_FOLDER)
        facts = {
            "target": target.name,
            "precision": model.precision if model.scheme else deployment.float_precision,
            "deployment": asdict(replace(deployment, full_range=model.has_full_range)),
            "scheme": model.scheme and asdict(model.scheme),
            "parameters": model.parameters,
            "gmacs": model.gmacs(),
            "gmacs_exported": model.gmacs(trimmed=True),
            "checks": checks,
            "recipe": without_paths(recipe),
            **({"cascade": cascade[1].model_dump(mode="json")} if cascade else {}),
        }
        finish_bundle(folder, card, facts)
