"""The latency of any shape, as a linear model over kinds of work, fitted to timed samples."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np
from scipy.optimize import nnls

from vitedge.models.structure import Factorable, ViTStructure
from vitedge.passes.pruning.obs import WEIGHT_LOAD_IN_TOKENS

# Arrays give the work of every combination at once, along a last axis.
Amount = int | np.ndarray
Ranks = Mapping[Factorable, Amount]
LAYERS_IN_BLOCK = 6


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
    """`weight` says how closely the fit must follow it."""

    work: np.ndarray
    milliseconds: float
    weight: float = 1


@dataclass(frozen=True)
class LatencyModel:
    """`coefficients` are milliseconds for a unit of each `Work`."""

    samples: tuple[LatencySample, ...]
    coefficients: np.ndarray

    @classmethod
    def fitted(cls, samples: Sequence[LatencySample]) -> Self:
        """By least relative error, with no price below zero."""
        rows = np.stack([sample.work * sample.weight / sample.milliseconds for sample in samples])
        units = np.linalg.norm(rows, axis=0).clip(min=1e-30)
        coefficients, _ = nnls(rows / units, np.array([sample.weight for sample in samples], float))
        return cls(tuple(samples), coefficients / units)

    @classmethod
    def unmeasured(cls) -> Self:
        """For a target that is not here to time. It ranks shapes, and its unit means nothing."""
        products = dict.fromkeys([Work.INT8_PRODUCTS, Work.FLOAT_PRODUCTS], 1)
        weights = dict.fromkeys([Work.INT8_WEIGHTS, Work.FLOAT_WEIGHTS], WEIGHT_LOAD_IN_TOKENS)
        return cls((), _work(products | weights | {Work.ATTENTION_PRODUCTS: 2}))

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
    tile = 3 * structure.patch_size**2
    total = _work({Work.CALLS: 1, Work.PIXELS: structure.patches * tile})
    total += _linear(structure.patches, tile * structure.width, "embed" in quantized)
    total += _linear(1, structure.features * structure.classes, "head" in quantized)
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
