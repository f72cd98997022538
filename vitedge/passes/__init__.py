"""One file for each technique. A pass changes a model in place."""

from vitedge.passes.base import Context, Pass
from vitedge.passes.distill import Distill
from vitedge.passes.drop_blocks import DropBlocks
from vitedge.passes.fit_head import FitHead
from vitedge.passes.low_rank import LowRank
from vitedge.passes.prune_heads import PruneHeads
from vitedge.passes.prune_mlp import PruneMlp
from vitedge.passes.qat import Qat
from vitedge.passes.quantize import Quantize
from vitedge.passes.quantize_weights import QuantizeWeights
from vitedge.passes.reduce_tokens import ReduceTokens
from vitedge.passes.resize import Resize
from vitedge.passes.shrink import Shrink
from vitedge.passes.student import Student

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
        FitHead,
        Distill,
        Quantize,
        QuantizeWeights,
        Qat,
        Shrink,
    )
}
