"""One file for each target: what it can run, and how to check, run and time a model there."""

from vitedge.errors import InputError, suggestion
from vitedge.targets.base import Target
from vitedge.targets.onnx_runtime import OnnxRuntime

__all__ = ["Target", "find_target"]

TARGETS: dict[str, Target] = {target.name: target for target in [OnnxRuntime()]}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(
            f"Unknown target '{name}'.{suggestion(name, TARGETS)} Use one of: {', '.join(TARGETS)}."
        )
    return TARGETS[name]
