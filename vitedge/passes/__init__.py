"""One file for each technique. A pass changes a model in place."""

from vitedge.passes.base import Context, Pass
from vitedge.passes.cut import DropBlocks, LimitBank, ReduceTokens, Resize
from vitedge.passes.low_rank import LowRank
from vitedge.passes.prune import PruneHeads, PruneMlp
from vitedge.passes.quantize import Quantize
from vitedge.passes.quantize_weights import QuantizeWeights
from vitedge.passes.teach import Distill, FitHead, Qat, Shrink, Student, Teach

__all__ = ["PASSES", "Context", "Pass"]

PASSES: dict[str, type[Pass]] = {
    kind.name: kind
    for kind in (
        Student,
        Resize,
        DropBlocks,
        ReduceTokens,
        PruneHeads,
        PruneMlp,
        LowRank,
        LimitBank,
        FitHead,
        Teach,
        Distill,
        Quantize,
        QuantizeWeights,
        Qat,
        Shrink,
    )
}
