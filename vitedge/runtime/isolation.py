"""Calling one of the runtime's functions in a fresh process."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path
from typing import Callable

# The first entry of the path would be the working folder, which may hold anything.
PROGRAM = (
    "import importlib, json, sys; sys.path[0] = sys.argv[1];"
    "getattr(importlib.import_module(sys.argv[2]), sys.argv[3])(*json.load(sys.stdin))"
)


def call_in_subprocess(function: Callable[..., None], *arguments: object) -> tuple[int, str]:
    """Return the exit code and all that was printed. The arguments are passed as JSON."""
    root = Path(__file__).resolve().parents[__name__.count(".")]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, str(root), function.__module__, function.__name__],
        input=json.dumps(arguments, default=str),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    return done.returncode, done.stdout
