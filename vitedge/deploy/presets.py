"""The boards and TensorRT versions that targets are made for, and the form of graph each wants."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from vitedge.models.graphs.files import OPSET
from vitedge.runtime.machine import parse_version


@dataclass(frozen=True)
class GraphRules:
    """A `weakly_typed` graph stays in float32, with float weights ahead of each Q/DQ pair.

    Without `layer_norm`, that operator is spelled out. `plain_attention` is the textbook form,
    which every engine but ONNX Runtime on a CPU fuses.
    """

    for_gpu: bool = False
    half: bool = False
    opset: int = OPSET
    layer_norm: bool = True
    weakly_typed: bool = False
    plain_attention: bool = False


CPU_RULES = GraphRules()


@dataclass(frozen=True)
class BoardPreset:
    """A board that is not `measurable` has a Python and a TensorRT too old for our runtime."""

    title: str
    tensorrt: str
    capability: str
    memory_gb: int
    precisions: list[str]
    measurable: bool = True


@dataclass(frozen=True)
class ArmPreset:
    """Whether it `has_dot_product` instructions is unknown for ARM in general."""

    title: str
    has_dot_product: bool | None


ARM_CPUS = {
    "arm64": ArmPreset("64-bit ARM machine", None),
    "raspberry-pi-4": ArmPreset("Raspberry Pi 4", False),
    "raspberry-pi-5": ArmPreset("Raspberry Pi 5", True),
}


@dataclass(frozen=True)
class Parser:
    """What a version of TensorRT reads."""

    opset: int
    operators: frozenset[str]


def _read(name: str) -> Any:
    return yaml.safe_load(Path(__file__).with_name(name).read_bytes())


BOARDS = {name: BoardPreset(**fields) for name, fields in _read("boards.yaml").items()}
_VERSIONS = _read("tensorrt.yaml")


def parser_of(version: str) -> Parser:
    wanted = parse_version(version)
    reached = [entry for first, entry in _VERSIONS.items() if parse_version(first) <= wanted]
    operators = frozenset(name for entry in reached for name in entry["operators"].split())
    return Parser(reached[-1]["opset"], operators)
