"""The TensorRT engine that a bundle keeps beside its model, so that copies of it start at once."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import Any

from ..deployable import Deployable
from ..errors import InputError, log
from ..manifest import read_versioned_json
from .base import Runner
from .tensorrt_backend import RECORD_FILE, RECORD_VERSION, TensorRT, is_whole
from .tensorrt_build import PLAN_FILE

ENGINE_FOLDER = "engine"


def open_bundle_engine(bundle: Path, model: Deployable, rebuild: bool) -> Runner:
    backend, folder = TensorRT(), bundle / ENGINE_FOLDER
    if rebuild:
        for stale in (folder, backend.cached_engine(model, 1)):
            shutil.rmtree(stale, ignore_errors=True)
    if folder.exists() and not is_whole(folder):
        log.warning("The engine in %s is damaged, and is built again.", folder)
        shutil.rmtree(folder, ignore_errors=True)
    elif folder.exists():
        record = read_versioned_json(folder / RECORD_FILE, RECORD_VERSION)
        _require_match(folder, record, backend.identity(model, 1))
        return backend.load(folder / PLAN_FILE, model, 1)
    plan = Path(backend.build(model, 1)["path"])
    try:
        with tempfile.TemporaryDirectory(dir=bundle, prefix=".partial-") as scratch:
            Path(shutil.copytree(plan.parent, Path(scratch, ENGINE_FOLDER))).rename(folder)
    except OSError:
        log.info("The bundle cannot be written, so its engine stays in %s.", plan.parent)
    return backend.load(plan, model, 1)


def _require_match(folder: Path, built: dict[str, Any], here: dict[str, Any]) -> None:
    if built.get("model_sha256") != here["model_sha256"]:
        problem = "was built from another model"
    elif any(built.get(key) != here[key] for key in here):
        problem = f"was built with {_machine(built)}, and this machine has {_machine(here)}"
    else:
        return
    raise InputError(
        f"The engine in {folder} {problem}. Build it here with `python predict.py --rebuild`."
    )


def _machine(record: dict[str, Any]) -> str:
    version, device, capability = map(record.get, ("tensorrt", "device", "capability"))
    return f"TensorRT {version} on {device} (SM {capability})"
