"""A memory of good patches, and the layers that score an image by it.

A patch scores its squared distance to the nearest one in the bank, as in PatchCore (Roth et al.,
2022). An image scores the mean of its worst patches, as in AnomalyDINO (Damm et al., 2025).

Their coresets seek out the oddest patches, and so keep any defect that was filed as good. Our bank
holds k-means centres instead, and only those that several images share.

A patch also scores for how far it leans towards synthetic defects, by Fisher's linear discriminant.
That tells a dent from the odd marks that good parts have. It never lowers a score.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median_high
from typing import Self

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from vitedge.data.defects import with_each_defect
from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw
from vitedge.deploy.graph import Graph
from vitedge.deploy.lowering import float32_layers
from vitedge.models.graphs.files import read_graph, rename_value, save_graph
from vitedge.runtime.backends import Runner
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.inputs.tiles import Tiles
from vitedge.runtime.machine import prefetch
from vitedge.runtime.manifest import MAP_NAME, SCORE_NAME
from vitedge.support.messages import track

# More images, or more of their tiles, are not read. So no cost grows with the data.
MAX_INPUTS, MAX_SAMPLES = 1000, 40_000
# The bank's size also follows the input's patches, which keeps it cheap beside a small backbone.
MAX_CENTRES, CENTRES_PER_PATCH, SAMPLES_PER_CENTRE = 1024, 4, 24
ITERATIONS = 3
# A centre stays if so many images share it, or a tenth of them where they are few.
MIN_SUPPORT, IMAGES_PER_SUPPORT = 8, 10
PAINTED_INPUTS, VISIBLE_LEVELS, SHRINKAGE = 96, 9, 0.1
WORST_SHARE = 0.01
# From a batch of inputs to their features.
Run = Callable[[np.ndarray], Tensor]
ROWS_AT_ONCE = 2048
TINY = 1e-12


def described(features: Tensor) -> Tensor:
    """From (inputs, channels, rows, columns) to (inputs, patches, channels).

    Each is half its own direction, and half the mean of its neighbourhood's.
    """
    directions = features / (features.square().sum(1, keepdim=True) + TINY).sqrt()
    around = functional.avg_pool2d(directions, 3, 1, 1, count_include_pad=False)
    return ((directions + around) / 2).flatten(2).mT


@dataclass(frozen=True)
class Bank:
    """A patch leans by its product with `direction`, plus `offset`."""

    centres: Tensor
    direction: Tensor
    offset: float

    @classmethod
    def fitted(cls, run: Run, goods: Sequence[ImageFile], framing: Preprocessing) -> Self:
        """An equal share of each image's patches is sampled."""
        random, share, samples = torch.Generator().manual_seed(0), -(-MAX_SAMPLES // len(goods)), []
        for inputs in inputs_of(goods, framing, "Reading good parts", MAX_INPUTS):
            rows = (patches := described(run(inputs))).flatten(0, 1)
            samples.append(rows[torch.randperm(len(rows), generator=random)[:share]])
        most = min(MAX_CENTRES, CENTRES_PER_PATCH * patches.shape[1])
        centres, rows = _shared_centres(samples, most, random), torch.cat(samples)
        mean, covariance = rows.mean(0), rows.T.cov(correction=0).double()
        ridge = (SHRINKAGE * covariance.diag().mean() + TINY) * torch.eye(len(mean))
        towards = _mean_of_painted(run, goods, framing) - mean
        direction = torch.linalg.solve(covariance + ridge, towards.double()).float()
        # Among good patches, it then varies as much as their distances do.
        spreads = (x.std(correction=0) for x in (_nearest(rows, centres)[0], rows @ direction))
        direction *= next(spreads) / (next(spreads) + TINY)
        return cls(centres, direction, -float(mean @ direction))

    def scores(self, features: Tensor) -> Tensor:
        """One for each input."""
        rows = (patches := described(features)).flatten(0, 1)
        each = _nearest(rows, self.centres)[0] + (rows @ self.direction + self.offset).relu()
        return each.view(len(patches), -1).topk(_worst(patches.shape[1])).values.mean(1)

    def add_to(self, model: onnx.ModelProto) -> list[str]:
        """Its features give way to a score and a map. Give the layers to keep in float32."""
        graph, [output] = Graph.extending(model, "bank"), model.graph.output
        _, _, rows, columns = (side.dim_value for side in output.type.tensor_type.shape.dim)
        rename_value(model.graph, output.name, features := "bank/features")
        del model.graph.output[:]
        with graph.in_float32():
            lengths = graph.op("Sqrt", graph.op("Add", _squares(graph, features, 1), TINY))
            directions = graph.op("Div", features, lengths)
            around = graph.op("AveragePool", directions, kernel_shape=[3, 3], pads=[1] * 4)
            patches = graph.op("Mul", graph.op("Add", directions, around), 0.5)
            patches = graph.transpose(graph.op("Reshape", patches, [0, 0, -1]), 0, 2, 1)
            products = graph.op("MatMul", patches, (2 * self.centres.T).contiguous())
            nearness = graph.op("Add", products, -self.centres.square().sum(1))
            nearest = graph.reduce("ReduceMax", nearness, 2)
            distances = graph.op("Sub", _squares(graph, patches, 2), nearest)
            leaning = graph.op("MatMul", patches, self.direction[:, None])
            leaning = graph.op("Relu", graph.op("Add", leaning, self.offset))
            scores = graph.op("Reshape", graph.op("Add", distances, leaning), [0, -1])
            worst, _ = graph.op_with_outputs(2, "TopK", scores, [_worst(rows * columns)], axis=1)
            graph.reduce("ReduceMean", worst, 1)
        graph.append_to(model, SCORE_NAME, 1)
        laid_out = Graph.extending(model, "bank_map")
        laid_out.op("Reshape", scores, [0, 1, rows, columns])
        laid_out.append_to(model, MAP_NAME, 1, rows, columns)
        return float32_layers(graph.nodes)


def _shared_centres(samples: Sequence[Tensor], most: int, random: torch.Generator) -> Tensor:
    """By Lloyd's algorithm, from a random start. Each of the `samples` is of one image."""
    rows = torch.cat([*samples])
    count = min(most, -(-len(rows) // SAMPLES_PER_CENTRE))
    centres = rows[torch.randperm(len(rows), generator=random)[:count]]
    for _ in range(ITERATIONS):
        _, owners = _nearest(rows, centres)
        sizes = owners.bincount(minlength=count)[:, None]
        sums = torch.zeros_like(centres).index_add_(0, owners, rows)
        centres = torch.where(sizes > 0, sums / sizes, centres)
    by_image = torch.split(owners, [len(each) for each in samples])
    support = torch.cat([torch.unique(each) for each in by_image]).bincount(minlength=count)
    needed = min(MIN_SUPPORT, -(-len(samples) // IMAGES_PER_SUPPORT), int(support.max()))
    return centres[support >= needed]


def _mean_of_painted(run: Run, goods: Sequence[ImageFile], framing: Preprocessing) -> Tensor:
    """Of the patches that synthetic defects change."""

    def paint(number: int) -> tuple[np.ndarray, np.ndarray]:
        random, tiles = (
            np.random.default_rng(number),
            _tiles_of(goods[number % len(goods)], framing),
        )
        levels = tiles.at(*tiles.corners[random.integers(len(tiles.corners))])
        painted = with_each_defect(levels, random)
        return framing.from_levels(painted)[None], np.abs(painted - levels.astype(np.float32))

    total, count = torch.tensor(0.0), TINY
    painted = prefetch(paint, range(PAINTED_INPUTS))
    for pixels, change in track(painted, "Reading synthetic defects", PAINTED_INPUTS):
        features, by_pixel = run(pixels), torch.from_numpy(change).mean(2)[None]
        by_patch = functional.adaptive_max_pool2d(
            functional.avg_pool2d(by_pixel, 2), (features.shape[2], features.shape[3])
        )
        changed = described(features)[0, by_patch.flatten() > VISIBLE_LEVELS]
        total, count = total + changed.sum(0), count + len(changed)
    return total / count


def _nearest(rows: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """The squared distance of each row to its nearest centre, and which that is."""
    offsets = -centres.square().sum(1)
    found = [offsets.addmm(some, centres.T, alpha=2).max(1) for some in rows.split(ROWS_AT_ONCE)]
    nearness, owners = map(torch.cat, zip(*found, strict=True))
    return rows.square().sum(1) - nearness, owners


def _worst(patches: int) -> int:
    return math.ceil(WORST_SHARE * patches)


def _squares(graph: Graph, values: str, axis: int) -> str:
    return graph.reduce("ReduceSum", graph.op("Mul", values, values), axis)


def remembered(goods: Sequence[ImageFile]) -> list[ImageFile]:
    """Those that a bank is made from."""
    return draw(goods, MAX_INPUTS)


def inputs_of(
    images: Sequence[ImageFile], framing: Preprocessing, description: str, in_all: int | None = None
) -> Iterator[np.ndarray]:
    """A batch for each: its one input, or its tiles. Of those, about `in_all` may be drawn."""

    def load(image: ImageFile) -> np.ndarray:
        corners = (tiles := _tiles_of(image, framing)).corners
        order = np.random.default_rng(int(image.digest, 16)).permutation(len(corners))
        drawn = order[: in_all and -(-in_all // len(images))]
        return np.stack([framing.from_levels(tiles.at(*corners[at])) for at in drawn])

    return track(prefetch(load, images), description, len(images))


def _tiles_of(image: ImageFile, framing: Preprocessing) -> Tiles:
    return Tiles.of(framing.region(framing.decode(image.path), str(image.path)), framing)


def usual_tiles(images: Sequence[ImageFile], framing: Preprocessing) -> int:
    """How many inputs one of them takes."""
    if not (framing.tile and images):
        return 1
    regions = (framing.region(framing.decode(x.path), str(x.path)) for x in draw(images, 9))
    sizes = (framing.resized_width_height(each.size) for each in regions)
    return median_high(len(framing.tile_corners(size)) for size in sizes)


def features_from(engine: Runner, inputs: np.ndarray) -> Tensor:
    return torch.from_numpy(np.stack([engine.run_one(each) for each in inputs]))


def add_bank(
    file: Path, engine: Runner, goods: Sequence[ImageFile], framing: Preprocessing
) -> tuple[Bank, list[str]]:
    """It is made of the features that this very file gives. With the layers to keep in float32."""
    bank = Bank.fitted(partial(features_from, engine), goods, framing)
    pinned = bank.add_to(model := read_graph(file))
    save_graph(model, file)
    return bank, pinned
