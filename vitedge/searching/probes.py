"""Timing shapes on the target. Their weights are made up, as no graph's work depends on them."""

import random
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from vitedge.defaults import TIMED_RUNS
from vitedge.export.artifact import Artifact
from vitedge.export.onnx_file import write_graph
from vitedge.models.card import Card
from vitedge.models.checkpoint import CHECKPOINT_FOLDER, save_checkpoint
from vitedge.models.model import Model
from vitedge.models.structure import ViTStructure
from vitedge.models.vit import ViT, assemble
from vitedge.progress import track
from vitedge.quant.linear import LayerQuantization
from vitedge.runtime.deployable import Deployable
from vitedge.runtime.hashing import file_sha256
from vitedge.runtime.manifest import MODEL_FILE
from vitedge.searching.latency import Probe, work_of
from vitedge.searching.memory import remembered
from vitedge.searching.plans import Plan, Slot, Space, nearest
from vitedge.targets.bench import Bench
from vitedge.targets.target import TORCH_ENGINES

RANDOM_PROBES, EVERY_NTH_IN_FLOAT = 16, 8
# The blocks of the two fixed shapes, and the share of the tokens that each keeps.
ANCHORS = (2, 1.0), (6, 0.1)
# TensorRT takes minutes to build a deep model.
DEEPEST_ON_GPU = 3
# These are loaded together and take turns.
AT_ONCE = 5
RUNS = 16
# A group whose yardstick is this much slower than its best was disturbed, and not evenly.
DISTURBED = 1.3
WEIGHT_SPREAD = 0.02
WEIGHT_STEP, INPUT_STEP = 2.0**-10, 2.0**-5


@dataclass
class _Group:
    """`medians` start with the yardstick's."""

    shapes: Sequence[ViTStructure]
    medians: list[float]
    weight: float = 1


@dataclass
class Prober:
    """A machine's pace drifts, so one probe is timed again with every group.

    Other work only ever adds time, so all are stated at the best pace that was seen.
    """

    card: Card
    bench: Bench
    _yardstick: ViTStructure | None = None
    _groups: list[_Group] = field(default_factory=list)

    def survey(self, space: Space) -> list[Probe]:
        """Shapes from all over the space. A few are in float, even where INT8 is to be had."""
        draws, target = random.Random(0), self.bench.target
        depth = len(space.whole.blocks)
        deepest = min(depth, DEEPEST_ON_GPU) if target.on_gpu else depth
        has_int8, shapes = "int8" in target.precisions, []
        # By chance, all float probes may have few tokens, and products would then pass for free.
        for blocks, share in ANCHORS:
            tokens = nearest(space.tokens, share * space.tokens[0])
            shapes.append(space.structure(_anchor(space, min(blocks, deepest), tokens)))
            shapes += [self.in_int8(shapes[-1])] * has_int8
        for number in range(1, RANDOM_PROBES + 1):
            in_int8 = has_int8 and number % EVERY_NTH_IN_FLOAT > 0
            blocks = draws.randint(1, deepest if in_int8 else -(-deepest // 2))
            shape = space.structure(_random_plan(space, blocks, draws))
            shapes.append(self.in_int8(shape) if in_int8 else shape)
        self._yardstick = shapes.pop(2 * len(ANCHORS))
        groups = [shapes[start : start + AT_ONCE] for start in range(0, len(shapes), AT_ONCE)]
        self._groups = [
            _Group(each, self._in_turns(each)) for each in track(groups, "Timing probes")
        ]
        for group in self._groups:
            self._mend(group)
        return self._probes()

    def in_int8(self, shape: ViTStructure) -> ViTStructure:
        target = self.bench.target
        form = LayerQuantization(scheme=target.scheme_for("int8"), mode=target.best_mode)
        return shape.model_copy(update={"quantized": dict.fromkeys(shape.linear_names(), form)})

    def time(self, shapes: Sequence[ViTStructure], weight: float = 1) -> list[Probe]:
        """Those of the survey, and then these."""
        self._groups.append(_Group(shapes, self._in_turns(shapes), weight))
        self._mend(self._groups[-1])
        return self._probes()

    def time_bundle(self, artifact: Artifact) -> float:
        return self.timed([self.bench.place("the candidate", artifact)], TIMED_RUNS)[0]

    def _in_turns(self, shapes: Sequence[ViTStructure], attempt: int = 1) -> list[float]:
        assert self._yardstick
        group = [self._yardstick, *shapes]
        key = group, attempt, self.bench.conditions.key(), self.bench.target.key()
        return remembered("latency", key, list[float], lambda: self._medians(group))

    @property
    def _pace(self) -> float:
        return min(group.medians[0] for group in self._groups)

    def _mend(self, group: _Group) -> None:
        # On a GPU that would build every engine again.
        if group.medians[0] > DISTURBED * self._pace and not self.bench.target.on_gpu:
            group.medians = min(group.medians, self._in_turns(group.shapes, attempt=2), key=sum)

    def _probes(self) -> list[Probe]:
        assert self._yardstick
        timed = [(self._yardstick, 1.0, 1.0)]
        for group in self._groups:
            shares = [median / group.medians[0] for median in group.medians[1:]]
            timed += zip(group.shapes, shares, [group.weight] * len(shares), strict=True)
        return [
            Probe(work_of(shape, shape.quantized), share * self._pace, weight)
            for shape, share, weight in timed
        ]

    def _medians(self, shapes: Sequence[ViTStructure]) -> list[float]:
        with tempfile.TemporaryDirectory() as scratch:
            models = [
                self.bench.placed(self.written(shape, Path(scratch, str(number))))
                for number, shape in enumerate(shapes)
            ]
            return self.timed(models, RUNS)

    def timed(self, models: list[dict[str, Any]], runs: int) -> list[float]:
        rounds = list(self.bench.time_in_turns(models, 1, runs))
        return [
            statistics.median(sample for turns in rounds for sample in turns[index])
            for index in range(len(models))
        ]

    def written(self, shape: ViTStructure, folder: Path) -> Deployable:
        folder.mkdir()
        target, file = self.bench.target, folder / MODEL_FILE
        preprocessing = self.card.preprocessing.at_size(*shape.image_size)
        model = Model(
            _made_up(shape), self.card.model_copy(update={"preprocessing": preprocessing})
        )
        deployment = target.deployment(write_graph(model, file, target.rules))
        if target.engine in TORCH_ENGINES:
            save_checkpoint(model, folder / CHECKPOINT_FOLDER)
        precision = model.precision if model.scheme else target.float_precision
        return Deployable(
            "a probe", file, file_sha256(file), precision, preprocessing, deployment, {}
        )


def _anchor(space: Space, blocks: int, tokens: int) -> Plan:
    """The first blocks and the last at their full widths, with `tokens` left after the first."""
    whole, last = space.untouched, len(space.whole.blocks) - 1
    kept = tokens if blocks > 1 else space.tokens[0]
    slots = (
        Slot(kept, 0, 0) if blocks - 1 <= index < last else Slot(kept, slot.heads, slot.mlp)
        for index, slot in enumerate(whole.slots)
    )
    return Plan(whole.size, tuple(slots))


def _random_plan(space: Space, blocks: int, draws: random.Random) -> Plan:
    """Its blocks are alike, so that each kind of work is large in some probes and small in some."""
    size, last = draws.choice(space.sizes), len(space.whole.blocks) - 1
    heads, mlp = draws.uniform(0.2, 1.2), draws.uniform(0.1, 1.2)
    cuts, depth_of_cut = draws.choice([0, 0.5, 1]), draws.uniform(0.6, 0.95)
    tokens, slots = space.patches(size), []
    for index, block in enumerate(space.whole.blocks):
        if blocks - 1 <= index < last:
            slots.append(Slot(tokens, 0, 0))
            continue
        if space.can_cut(index) and draws.random() < cuts:
            tokens = nearest(space.tokens, tokens * depth_of_cut)
        kept = nearest(space.heads[index], heads * block.heads)
        slots.append(Slot(tokens, kept, nearest(space.mlps[index], mlp * block.mlp_width)))
    return Plan(size, tuple(slots))


def _made_up(shape: ViTStructure) -> ViT:
    """No two tensors are equal, or an engine might keep one copy and load it from its cache."""
    with torch.device("meta"):
        blanks = ViT(shape).state_dict()
    generator = torch.Generator().manual_seed(0)
    fixed = {"weight_scale": WEIGHT_STEP, "input_scale": INPUT_STEP, "input_zero_point": 0}
    tensors = {}
    for name, blank in blanks.items():
        tensor = torch.empty(blank.shape)
        if (value := fixed.get(name.rpartition(".")[2])) is not None:
            tensors[name] = tensor.fill_(value)
        else:
            is_gain = "norm" in name and name.endswith("weight")
            tensors[name] = is_gain + tensor.uniform_(-1, 1, generator=generator) * WEIGHT_SPREAD
    return assemble(shape, tensors)
