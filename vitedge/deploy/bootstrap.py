"""The first program on a device: it unpacks the runtime and starts its agent.

It is sent as text, and must get far enough on Python 3.6 to say that that is too old.
"""

import importlib
import json
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

PACKAGE = "vitedge_runtime"


def start(prefix: str, folder: Path, mark_file: str, sources: "dict[str, str]") -> None:
    try:
        problem = _too_old()
        if not problem:
            _unpack(folder, sources)
            (folder / mark_file).touch()
    except OSError as error:
        problem = (
            f"The runtime cannot be stored ({error}). Free some disk space, or set VITEDGE_CACHE "
            "to a folder that can be written."
        )
    if problem:
        print(f"\n{prefix}" + json.dumps({"error": problem, "kind": "VitedgeError", "details": []}))
    else:
        importlib.import_module(f"{PACKAGE}.device.agent").serve()


def _too_old() -> str:
    if tuple(map(int, platform.python_version_tuple()[:2])) >= (3, 8):
        return ""
    return f"Python {platform.python_version()} is too old. Name 3.8 or later with --device-python."


def _unpack(folder: Path, sources: "dict[str, str]") -> None:
    stored = {folder / PACKAGE / name: text.encode() for name, text in sources.items()}
    if not all(path.is_file() and path.read_bytes() == text for path, text in stored.items()):
        shutil.rmtree(folder / PACKAGE, ignore_errors=True)
        os.makedirs(folder, exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=folder))
        for name, text in sources.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_text(text, encoding="utf-8")
        staging.rename(folder / PACKAGE)
    sys.path[0] = str(folder)
