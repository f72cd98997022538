"""What this machine is, and what is installed on it."""

from __future__ import annotations

import importlib
import platform
import shutil
import sys
from typing import Any

from ..cache import cache_folder
from ..machine import describe_cpu
from .board import describe_board, hottest_celsius

PACKAGES = {
    "numpy": "numpy",
    "PIL": "pillow",
    "onnxruntime": "onnxruntime",
    "openvino": "openvino",
    "tensorrt": "tensorrt",
}


def import_problem() -> str | None:
    missing = [PACKAGES[name] for name in ("numpy", "PIL") if not _version(name)]
    if not missing:
        return None
    return (
        f"{sys.executable} lacks {' and '.join(missing)}, and vitedge installs nothing. Run "
        f"`pip install {' '.join(missing)}` there, or name another Python with --device-python."
    )


def system_info() -> dict[str, Any]:
    cpu, features = describe_cpu()
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu,
        "features": features,
        "board": describe_board(),
        "temperature_c": hottest_celsius(),
        "python": f"{platform.python_version()} ({sys.executable})",
        "packages": {package: _version(name) for name, package in PACKAGES.items()},
        "cache": str(cache_folder()),
        "free_gb": shutil.disk_usage(cache_folder()).free / 1e9,
    }


def _version(name: str) -> str | None:
    try:
        return str(importlib.import_module(name).__version__)
    except (ImportError, AttributeError):
        return None
