"""The latency of any shape: a linear model over kinds of work, fitted to timed samples.

The samples' weights are random, as no graph's work depends on them.
"""

import random
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Self

import numpy as np
import torch
from scipy.optimize import nnls

from vitedge.deploy.artifact import Artifact
from vitedge.deploy.harness import Harness
from vitedge.deploy.onnx_file import write_graph
from vitedge.deploy.targets import Target
from vitedge.models.card import Card
from vitedge.models.model import CHECKPOINT_FOLDER, Model, save_checkpoint
from vitedge.models.network import Factorable, ViTStructure
from vitedge.models.quantization import LayerQuantization
from vitedge.models.vit import ViT, assemble
from vitedge.passes.prune import WEIGHT_LOAD_IN_TOKENS
from vitedge.recipe_search.space import BlockConfig, SearchSpace, Subnet, nearest, search_space
from vitedge.runtime.deployable import Deployable
from vitedge.support.cache import cached
from vitedge.support.messages import track

# Arrays give the work of every combination at once, along a last axis.
Amount = int | np.ndarray
Ranks = Mapping[Factorable, Amount]
LAYERS_IN_BLOCK = 6
SAMPLED_SCALES = 1, 0.7, 0.5, 0.35, 0.2
RANDOM_SAMPLES, EVERY_NTH_IN_FLOAT = 15, 7
# Of the model's width.
FACTORED_RANK_SHARE = 0.25
# The blocks of the two fixed shapes, and the share of the tokens that each keeps.
ANCHORS = (2, 1.0), (6, 0.1)
# TensorRT takes minutes to build a deep model.
DEEPEST_ON_GPU = 3
# These are loaded together and take turns.
AT_ONCE = 5
RUNS = 16
# A group whose reference is this much slower than its best was disturbed, and not evenly.
DISTURBED = 1.3
WEIGHT_SPREAD = 0.02
WEIGHT_STEP, INPUT_STEP = 2.0**-10, 2.0**-5


class Work(IntEnum):
    CALLS = 0
    PIXELS = 1
    BLOCKS = 2
    INT8_PRODUCTS = 3
    INT8_WEIGHTS = 4
    FLOAT_PRODUCTS = 5
    FLOAT_WEIGHTS = 6
    ATTENTION_PRODUCTS = 7
    TOKEN_VALUES = 8
    HIDDEN_VALUES = 9
    CUTS = 10
    CUT_PAIRS = 11


@dataclass(frozen=True)
class LatencySample:
    work: np.ndarray
    milliseconds: float


@dataclass(frozen=True)
class LatencyModel:
    """`coefficients` are milliseconds for a unit of each `Work`."""

    samples: tuple[LatencySample, ...]
    coefficients: np.ndarray

    @classmethod
    def fitted(cls, samples: Sequence[LatencySample]) -> Self:
        """By least relative error, with no price below zero."""
        rows = np.stack([sample.work / sample.milliseconds for sample in samples])
        units = np.linalg.norm(rows, axis=0).clip(min=1e-30)
        coefficients, _ = nnls(rows / units, np.ones(len(samples)))
        return cls(tuple(samples), coefficients / units)

    @classmethod
    def unmeasured(cls) -> Self:
        """For a target that is not here to time. It ranks shapes, and its unit means nothing."""
        products = {Work.INT8_PRODUCTS: 0.5, Work.FLOAT_PRODUCTS: 1}
        weights = {
            Work.INT8_WEIGHTS: WEIGHT_LOAD_IN_TOKENS / 2,
            Work.FLOAT_WEIGHTS: WEIGHT_LOAD_IN_TOKENS,
        }
        return cls((), _work(products | weights | {Work.ATTENTION_PRODUCTS: 2}) / 1e9)

    def of(self, structure: ViTStructure, quantized: Collection[str]) -> float:
        return float(count_work(structure, quantized) @ self.coefficients)

    def saved_by_int8(self, structure: ViTStructure) -> dict[str, float]:
        """For each layer."""
        in_float = self.of(structure, ())
        return {name: in_float - self.of(structure, [name]) for name in structure.layer_names}


def count_work(structure: ViTStructure, quantized: Collection[str]) -> np.ndarray:
    counts, total = structure.token_counts(), ends_work(structure, quantized)
    for index, block in enumerate(structure.blocks):
        prefix = f"layers.{index}."
        parts = {name.removeprefix(prefix) for name in quantized if name.startswith(prefix)}
        before, after = counts[index : index + 2]
        wanted = structure.last_tokens if index == len(structure.blocks) - 1 else None
        inner, ranks = block.heads * block.head_width, block.ranks
        total += attention_work(structure.width, inner, before, wanted or before, parts, ranks)
        total += mlp_work(structure.width, block.mlp_width, wanted or after, parts, ranks)
        if after < before and not wanted:
            total += cut_work(before)
    return total


def ends_work(structure: ViTStructure, quantized: Collection[str]) -> np.ndarray:
    """All that is outside the blocks."""
    tile, rows = 3 * structure.patch_size**2, structure.patches if structure.readout == "map" else 1
    total = _work({Work.CALLS: 1, Work.PIXELS: structure.patches * tile})
    total += _linear(structure.patches, tile * structure.width, "embed" in quantized)
    total += _linear(rows, structure.features * structure.head_outputs, "head" in quantized)
    return total


def attention_work(
    width: int,
    inner: Amount,
    keys: Amount,
    queries: Amount,
    quantized: Collection[str],
    ranks: Ranks,
) -> np.ndarray:
    total = _work(
        {
            Work.BLOCKS: 1,
            Work.ATTENTION_PRODUCTS: keys * queries * inner,
            Work.TOKEN_VALUES: keys * width,
            Work.HIDDEN_VALUES: 2 * (keys + queries) * inner,
        }
    )
    for part, rows in (("query", queries), ("key", keys), ("value", keys)):
        total = total + _linear(rows, ranks.get("qkv", width) * inner, part in quantized)
    total = total + _linear(queries, width * inner, "proj" in quantized)
    return np.asarray(total + _basis("qkv", width, keys, quantized, ranks))


def mlp_work(
    width: int, hidden: Amount, tokens: Amount, quantized: Collection[str], ranks: Ranks
) -> np.ndarray:
    total = _work({Work.TOKEN_VALUES: tokens * width, Work.HIDDEN_VALUES: 2 * tokens * hidden})
    for part in ("fc1", "fc2"):
        total = total + _linear(tokens, ranks.get(part, width) * hidden, part in quantized)
        total = total + _basis(part, width, tokens, quantized, ranks)
    return total


def cut_work(tokens: int) -> np.ndarray:
    return _work({Work.CUTS: 1, Work.CUT_PAIRS: tokens**2})


def _basis(
    name: Factorable, width: int, rows: Amount, quantized: Collection[str], ranks: Ranks
) -> np.ndarray:
    """It is one more layer to call, with one more tensor to write and read."""
    if name not in ranks:
        return _work({})
    extra = _work({Work.BLOCKS: 1 / LAYERS_IN_BLOCK, Work.HIDDEN_VALUES: 2 * rows * ranks[name]})
    return np.asarray(extra + _linear(rows, width * ranks[name], f"{name}_basis" in quantized))


def _linear(rows: Amount, weights: Amount, is_int8: bool) -> np.ndarray:
    if is_int8:
        return _work({Work.INT8_PRODUCTS: rows * weights, Work.INT8_WEIGHTS: weights})
    return _work({Work.FLOAT_PRODUCTS: rows * weights, Work.FLOAT_WEIGHTS: weights})


def _work(amounts: Mapping[Work, float | np.ndarray]) -> np.ndarray:
    total = np.zeros((*np.broadcast(0, *amounts.values()).shape, len(Work)))
    for kind, amount in amounts.items():
        total[..., kind] = amount
    return total


@dataclass
class LatencySampler:
    """A machine's speed drifts, so one sample is timed again with every group.

    All are stated at its median speed. The best that was seen may be a third higher, and rare.
    """

    card: Card
    harness: Harness
    reference: ViTStructure | None = None

    def sample(self, space: SearchSpace) -> list[LatencySample]:
        """Shapes from all over the space. A few are in float, even where INT8 is to be had."""
        draws, target = random.Random(0), self.harness.target
        depth = len(space.original.blocks)
        deepest = min(depth, DEEPEST_ON_GPU) if target.on_gpu else depth
        has_int8, shapes = "int8" in target.precisions, []
        # By chance, all float samples may have few tokens, and products would then pass for free.
        for blocks, share in ANCHORS:
            tokens = nearest(space.tokens, share * space.tokens[0])
            shapes.append(space.structure(_anchor(space, min(blocks, deepest), tokens)))
            shapes += [self.in_int8(shapes[-1])] if has_int8 else []
        for number in range(1, RANDOM_SAMPLES + 1):
            in_int8 = has_int8 and number % EVERY_NTH_IN_FLOAT > 0
            blocks = draws.randint(1, deepest if in_int8 else -(-deepest // 2))
            shape = space.structure(_random_subnet(space, blocks, draws))
            shapes.append(self.in_int8(shape) if in_int8 else shape)
        # A tiny one is slowed by the models beside it, which would then all seem faster.
        self.reference = max(shapes, key=lambda shape: shape.macs(trimmed=True))
        shapes.remove(self.reference)
        if space.ranks:
            # Without ranks, products and the values between layers grow together in every sample.
            twins = [space.structure(_factored(space, min(x, deepest))) for x, _ in ANCHORS]
            shapes[:0] = map(self.in_int8, twins) if has_int8 else twins
        groups = [shapes[start : start + AT_ONCE] for start in range(0, len(shapes), AT_ONCE)]
        return [LatencySample(count_work(x, x.quantized), ms) for x, ms in self._timed(groups)]

    def in_int8(self, shape: ViTStructure) -> ViTStructure:
        target = self.harness.target
        form = LayerQuantization(
            scheme=target.scheme_for("int8"), mode=target.engine.activation_mode
        )
        return shape.model_copy(update={"quantized": dict.fromkeys(shape.layer_names, form)})

    def _in_turns(self, shapes: Sequence[ViTStructure], attempt: int = 1) -> list[float]:
        """The reference's median comes first."""
        assert self.reference
        group = [self.reference, *shapes]
        key = group, attempt, self.harness.conditions.key(), self.harness.target.key()
        return cached("latency", key, list[float], lambda: self._medians(group))

    def _timed(self, groups: Sequence[Sequence[ViTStructure]]) -> list[tuple[ViTStructure, float]]:
        """Each shape with its milliseconds, the reference first."""
        assert self.reference
        medians = [
            self._in_turns(group)
            for group in track(groups, "Sampling latencies", "groups of models")
        ]
        # Before any repeat, as one is kept only if it is quicker.
        typical_ms = median(each[0] for each in medians)
        timed = [(self.reference, typical_ms)]
        for at, group in enumerate(groups):
            was_disturbed = medians[at][0] > DISTURBED * min(each[0] for each in medians)
            # On a GPU, a repeat would build every engine again.
            if was_disturbed and not self.harness.target.on_gpu:
                medians[at] = min(medians[at], self._in_turns(group, attempt=2), key=sum)
            reference, *own = medians[at]
            timed += zip(group, (each / reference * typical_ms for each in own), strict=True)
        return timed

    def _medians(self, shapes: Sequence[ViTStructure]) -> list[float]:
        return median_ms(map(self.random_model, shapes), self.harness)

    def random_model(self, shape: ViTStructure) -> Model:
        preprocessing = self.card.preprocessing.at_size(*shape.image_size)
        card = self.card.model_copy(update={"preprocessing": preprocessing})
        return Model(_random_network(shape), card)


class Timer:
    """A ViT's latency is predicted, by one model for all of them. Any other network's is timed.

    Where the target is not here to time, work stands in, and the unit means nothing. Where the
    latency `has_limit`, a file's time is stated as it was measured. An image takes so many `tiles`.
    """

    def __init__(
        self, models: Sequence[Model], harness: Harness, has_limit: bool, tiles: int = 1
    ) -> None:
        self.harness, self._has_limit, self.tiles = harness, has_limit, tiles
        self.has_int8 = "int8" in harness.target.precisions
        # The widest student's shapes take far less time to sample than the original's.
        vits = [each for each in models if isinstance(each.network, ViT)]
        self._sampled = max(vits[1:] or vits, key=Model.gmacs, default=None)
        self._sampler = LatencySampler(
            self._sampled.card if self._sampled else models[0].card, harness
        )

    @cached_property
    def model(self) -> LatencyModel:
        if self.harness.accuracy_only or not self._sampled:
            return LatencyModel.unmeasured()
        space = search_space(
            self._sampled.vit.structure, self.harness.target.on_gpu, SAMPLED_SCALES
        )
        return LatencyModel.fitted(self._sampler.sample(space))

    def of_shape(self, shape: ViTStructure) -> float:
        """In INT8, if the target has that."""
        return self.tiles * self.model.of(shape, shape.layer_names if self.has_int8 else ())

    def of_models(self, models: Sequence[Model]) -> list[float]:
        if self.harness.accuracy_only:
            return [self.tiles * model.gmacs() for model in models]
        inputs = [x.network.structure for x in models], self.harness.conditions.key()
        key = inputs, [each.milliseconds for each in self.model.samples[:1]]
        found = cached("latency", key, list[float], lambda: self._steadied(models, []))
        return [self.tiles * each for each in found]

    def of_files(self, artifacts: Sequence[Artifact]) -> list[float]:
        """Timed in turns. A cascade's is its worst case."""
        if self.harness.accuracy_only:
            manifests = (each.manifest for each in artifacts)
            return [each.gmacs_exported / (1 + (each.precision == "int8")) for each in manifests]
        if self._has_limit:
            return median_ms([], self.harness, artifacts)
        return self._steadied([], artifacts)

    def _steadied(self, models: Sequence[Model], artifacts: Sequence[Artifact]) -> list[float]:
        """The machine's speed drifts, so they are stated at the speed that the samples are."""
        if not (self.model.samples and (shape := self._sampler.reference)):
            return median_ms(models, self.harness, artifacts)
        group = chain(map(self._sampler.random_model, [shape]), models)
        reference, *own = median_ms(group, self.harness, artifacts)
        return [each / reference * self.model.samples[0].milliseconds for each in own]


def median_ms(
    models: Iterable[Model], harness: Harness, artifacts: Sequence[Artifact] = ()
) -> list[float]:
    """Timed in turns, with no check of the models' files."""
    with tempfile.TemporaryDirectory() as scratch:
        files = (written(x, harness.target, Path(scratch, str(at))) for at, x in enumerate(models))
        placed = [
            *map(harness.placed, files),
            *(harness.place("a candidate", x) for x in artifacts),
        ]
        return harness.median_ms(placed, 2 * RUNS if artifacts else RUNS)


def written(model: Model, target: Target, folder: Path) -> Deployable:
    """It runs one input, whatever its tiles."""
    folder.mkdir()
    file = folder / target.engine.model_file
    preprocessing = replace(model.card.preprocessing, tile=None)
    deployment = target.deployment(write_graph(model, file, target.rules))
    if target.engine.runs_checkpoint:
        save_checkpoint(model, folder / CHECKPOINT_FOLDER)
    precision = model.precision if model.scheme else target.float_precision
    sample = Deployable.of_file("a latency sample", file, precision, preprocessing, deployment)
    return sample.altered(gmacs_exported=model.gmacs(trimmed=True))


def _random_network(shape: ViTStructure) -> ViT:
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


def _anchor(space: SearchSpace, depth: int, tokens: int) -> Subnet:
    """The first blocks and the last at their full widths, with `tokens` left after the first."""
    full, last = space.full_subnet, len(space.original.blocks) - 1
    kept = tokens if depth > 1 else space.tokens[0]
    blocks = [BlockConfig(kept, config.heads, config.mlp) for config in full.blocks]
    blocks[depth - 1 : last] = [BlockConfig(kept, 0, 0)] * (last - depth + 1)
    return Subnet(full.size, tuple(blocks))


def _factored(space: SearchSpace, depth: int) -> Subnet:
    """An anchor with all of its tokens, and every layer at a low rank."""
    subnet = _anchor(space, depth, space.tokens[0])
    for (at, name), (_, *ranks) in space.ranks.items():
        rank = nearest(ranks, FACTORED_RANK_SHARE * space.original.width)
        subnet = subnet.changed(at, **{name: rank})
    return subnet


def _random_subnet(space: SearchSpace, depth: int, draws: random.Random) -> Subnet:
    """Its blocks are alike, so each kind of work is large in some samples and small in some."""
    size, last = draws.choice(space.sizes), len(space.original.blocks) - 1
    heads, mlp = draws.uniform(0.2, 1.2), draws.uniform(0.1, 1.2)
    cuts, depth_of_cut = draws.choice([0, 0.5, 1]), draws.uniform(0.6, 0.95)
    tokens, blocks = space.patches(size), []
    for index, block in enumerate(space.original.blocks):
        if depth - 1 <= index < last:
            blocks.append(BlockConfig(tokens, 0, 0))
            continue
        if space.can_cut(index) and draws.random() < cuts:
            tokens = nearest(space.tokens, tokens * depth_of_cut)
        kept = nearest(space.heads[index], heads * block.heads)
        blocks.append(BlockConfig(tokens, kept, nearest(space.mlps[index], mlp * block.mlp_width)))
    return Subnet(size, tuple(blocks))
