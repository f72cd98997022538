"""Quantization-aware training: distillation that also learns the scales (`training/lsq.py`)."""

from typing import ClassVar

from vitedge.passes.base import Pass
from vitedge.passes.distill import Distill
from vitedge.passes.quantize import Quantize


class Qat(Distill):
    name: ClassVar[str] = "qat"

    def prerequisite(self) -> Pass:
        return Quantize(mode="auto")
