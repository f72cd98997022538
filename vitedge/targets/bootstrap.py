"""The first program on a device: it unpacks the runtime and starts its agent.

It is sent as text, and must get far enough on Python 3.6 to say that that is too old.
"""

import importlib
import json
import os
import platform
import sys
import tempfile

PACKAGE = "vitedge_runtime"


def start(mark: str, key: str, sources: "dict[str, str]") -> None:
    try:
        problem = _too_old()
        if not problem:
            _unpack(key, sources)
    except OSError as error:
        problem = (
            f"The runtime cannot be stored ({error}). Free some disk space, or set VITEDGE_CACHE "
            "to a folder that can be written."
        )
    if problem:
        print(f"\n{mark}" + json.dumps({"error": problem, "kind": "VitedgeError", "details": []}))
    else:
        importlib.import_module(f"{PACKAGE}.agent").serve()


def _too_old() -> str:
    if tuple(map(int, platform.python_version_tuple()[:2])) >= (3, 8):
        return ""
    return f"Python {platform.python_version()} is too old. Name 3.8 or later with --device-python."


def _unpack(key: str, sources: "dict[str, str]") -> None:
    root = os.environ.get("VITEDGE_CACHE") or os.path.expanduser("~/.cache/vitedge")
    folder = os.path.join(root, "runtimes", key)
    if not os.path.isdir(os.path.join(folder, PACKAGE)):
        os.makedirs(folder, exist_ok=True)
        staging = tempfile.mkdtemp(dir=folder)
        for name, text in sources.items():
            with open(os.path.join(staging, name), "w", encoding="utf-8") as file:
                file.write(text)
        os.rename(staging, os.path.join(folder, PACKAGE))
    sys.path[0] = folder
