"""Quantization-aware training: distillation that also learns the scales (`training/lsq.py`)."""

from typing import ClassVar

from vitedge.models.structure import Structure
from vitedge.passes.base import Pass, require_vit
from vitedge.passes.distill import Distill
from vitedge.passes.quantize import Quantize


class Qat(Distill):
    name: ClassVar[str] = "qat"

    def prerequisite(self) -> Pass:
        return Quantize(mode="auto")

    def check(self, structure: Structure) -> Structure:
        return require_vit(structure)
