"""The form that a target wants its graph in."""

from dataclasses import dataclass

# Every graph is first written at this opset, in float32.
OPSET = 17
# x86 without VNNI adds two uint8 x int8 products in 16 bits. 2 x 255 x 64 still fits.
X86_WEIGHT_LIMIT = 64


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
