"""The folder that goes to the device: the ONNX file, what it needs to run, and its checkpoint."""

import json
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from vitedge import runtime
from vitedge.export.onnx_file import write_onnx
from vitedge.files import staged
from vitedge.models.checkpoint import CHECKPOINT_FOLDER, save_checkpoint
from vitedge.models.model import Model
from vitedge.runtime.hashing import file_sha256
from vitedge.runtime.manifest import FORMAT_VERSION, MANIFEST_FILE, MODEL_FILE
from vitedge.version import __version__

RUNTIME_PACKAGE = "vitedge_runtime"
PREDICT_SCRIPT = f'''\
"""Classify images: python predict.py IMAGE... It needs NumPy, Pillow and onnxruntime."""

import sys
from pathlib import Path

from {RUNTIME_PACKAGE}.prediction import main

if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parent))
'''


def write_bundle(
    model: Model,
    destination: Path,
    target: str,
    recipe: dict[str, Any],
    check_graph: Callable[[Path], dict[str, int]],
    sample: np.ndarray | None = None,
) -> None:
    """`check_graph` is the target's own check of the ONNX file; its findings are recorded."""
    with staged(destination) as folder:
        folder.mkdir()
        distance = write_onnx(model, folder / MODEL_FILE, sample)
        checks = {"logit_distance": distance, **check_graph(folder / MODEL_FILE)}
        save_checkpoint(model, folder / CHECKPOINT_FOLDER)
        (folder / "predict.py").write_text(PREDICT_SCRIPT, encoding="utf-8")
        (folder / RUNTIME_PACKAGE).mkdir()
        for source in Path(runtime.__file__).parent.glob("*.py"):
            shutil.copyfile(source, folder / RUNTIME_PACKAGE / source.name)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        manifest = {
            "format_version": FORMAT_VERSION,
            "vitedge_version": __version__,
            "target": target,
            "precision": model.precision,
            "scheme": model.scheme and asdict(model.scheme),
            "parameters": model.parameters,
            "gmacs": model.gmacs(),
            "gmacs_exported": model.gmacs(trimmed=True),
            "checks": checks,
            "hashes": {path.relative_to(folder).as_posix(): file_sha256(path) for path in files},
            **model.card.model_dump(mode="json"),
            "recipe": recipe,
        }
        (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
