"""What each target wants of a model, and running one there: on this machine, or over ssh."""

import re
from dataclasses import replace

from vitedge.runtime.deployable import CPU_ENGINE, OPENVINO
from vitedge.support.errors import InputError, suggestion
from vitedge.targets.presets import ARM_CPUS, BOARDS
from vitedge.targets.target import Target

__all__ = ["TARGETS", "USUAL_TENSORRT", "Target", "find_target"]

# Its graphs also suit every later version.
USUAL_TENSORRT = "10.3"
KNOWN_VERSION = re.compile(r"(8\.[2-6]|1[01](\.\d{1,2})?)(\.\d{1,3}){0,2}")


def _target(name: str, *precisions: str, tensorrt: str | None = None) -> Target:
    return Target(name, name, precisions, precisions[0], tensorrt)


TARGETS = {
    target.name: target
    for target in [
        _target(CPU_ENGINE, "fp32", "int8"),
        _target(OPENVINO, "bf16", "fp32", "int8"),
        *(
            Target(name, CPU_ENGINE, ("fp32", "int8"), "fp32", arm=x)
            for name, x in ARM_CPUS.items()
        ),
        _target("onnxruntime-cuda", "fp16", "fp32"),
        _target("onnxruntime-tensorrt", "fp16", "fp32", "int8", tensorrt=USUAL_TENSORRT),
        _target("cuda", "fp16", "bf16", "fp32"),
        _target("torch-tensorrt", "fp16", "bf16", "fp32"),
        _target("tensorrt", "fp16", "fp32", "int8", "fp8", tensorrt=USUAL_TENSORRT),
        *(
            Target(name, "tensorrt", tuple(each.precisions), "fp16", each.tensorrt, board=each)
            for name, each in BOARDS.items()
        ),
    ]
}


def find_target(given: str, float_precision: str | None = None) -> Target:
    """`given` is a name, or NAME@VERSION for another version of TensorRT."""
    name, has_version, version = given.lower().partition("@")
    if name not in TARGETS:
        raise InputError(
            f"Unknown target '{name}'.{suggestion(name, TARGETS)} Use one of: {', '.join(TARGETS)}."
        )
    target = TARGETS[name]
    if has_version:
        if not target.tensorrt or not KNOWN_VERSION.fullmatch(version):
            raise InputError(
                f"'{given}' is no target. After the @ goes a version of TensorRT, not of JetPack, "
                "from 8.2 to 11, as in tensorrt@8.6 or jetson-orin-nano@8.5."
            )
        oldest = version if "." in version else f"{version}.0"
        target = replace(target.with_tensorrt(oldest), named_version=version)
    return target.in_float(float_precision)
