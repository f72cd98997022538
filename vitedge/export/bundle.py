"""The folder that goes to the device: the ONNX file, what it needs to run, and its checkpoint."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from vitedge.export.artifact import CascadeRecord
from vitedge.export.onnx_file import write_onnx
from vitedge.export.self_test import write_self_test
from vitedge.models.checkpoint import CHECKPOINT_FOLDER, save_checkpoint
from vitedge.models.model import Model
from vitedge.quant.rules import GraphRules
from vitedge.runtime.deployable import Deployment
from vitedge.runtime.hashing import file_sha256
from vitedge.runtime.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    MODEL_FILE,
    QUICK_FOLDER,
    RUNTIME_PACKAGE,
    SELF_TEST_FOLDER,
)
from vitedge.support.files import staged, write_text
from vitedge.support.sources import runtime_sources
from vitedge.version import __version__

PREDICT_SCRIPT = f'''\
"""Classify images: python predict.py IMAGE... It needs NumPy, Pillow and an engine.

For a camera loop, `from predict import Predictor`. See MODEL_CARD.md.
"""

import sys
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
sys.path.insert(0, str(BUNDLE))

from {RUNTIME_PACKAGE}.inference import predictor, script


class Predictor(predictor.Predictor):
    def __init__(self, bundle=BUNDLE, **options):
        super().__init__(bundle, **options)


if __name__ == "__main__":
    sys.exit(script.main(BUNDLE))
'''


class BundleTarget(Protocol):
    """What a bundle needs to know of its target."""

    @property
    def name(self) -> str: ...
    @property
    def rules(self) -> GraphRules: ...
    def deployment(self, float32_layers: list[str]) -> Deployment: ...
    def check_graph(self, model_file: Path) -> dict[str, int]: ...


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
        del written  # its engine is as large as the model
        checks = {"logit_distance": distance, **target.check_graph(folder / MODEL_FILE)}
        save_checkpoint(model, folder / CHECKPOINT_FOLDER)
        (folder / "predict.py").write_text(PREDICT_SCRIPT, encoding="utf-8")
        for name, source in runtime_sources().items():
            if not name.startswith("device/"):
                write_text(folder / RUNTIME_PACKAGE / name, source)
        if cascade:
            shutil.move(cascade[0], folder / QUICK_FOLDER)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        manifest = {
            "format_version": FORMAT_VERSION,
            "vitedge_version": __version__,
            "target": target.name,
            "precision": model.precision if model.scheme else deployment.float_precision,
            "deployment": asdict(deployment),
            "scheme": model.scheme and asdict(model.scheme),
            "parameters": model.parameters,
            "gmacs": model.gmacs(),
            "gmacs_exported": model.gmacs(trimmed=True),
            "checks": checks,
            "hashes": {path.relative_to(folder).as_posix(): file_sha256(path) for path in files},
            **model.card.model_dump(mode="json"),
            "recipe": recipe,
            **({"cascade": cascade[1].model_dump(mode="json")} if cascade else {}),
        }
        (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
