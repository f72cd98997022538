"""A memory of good patches, and the layers that score an image by it.

A patch scores its squared distance to the nearest one in the bank, as in PatchCore (Roth et al.,
2022). An image scores the mean of its worst patches, as in AnomalyDINO (Damm et al., 2025).

Their coresets seek out the oddest patches, and so keep any defect that was filed as good. Our bank
holds k-means centres instead, and only those that several images share.

A small discriminator learns to tell good patches from synthetic defects, as in GLASS (Chen et al.,
2024). It tells a dent from the odd marks that good parts have. It never lowers a score.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.data.defects import with_any_defects
from vitedge.data.folders import ImageFile
from vitedge.deploy.graph import Graph, write_linear
from vitedge.deploy.lowering import float32_layers
from vitedge.models.card import Card
from vitedge.models.graphs.files import read_graph, rename_value, save_graph
from vitedge.models.network import linear_from
from vitedge.runtime.backends import Runner
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.inputs.tiles import Tiles
from vitedge.runtime.machine import prefetch
from vitedge.runtime.manifest import MAP_NAME, SCORE_NAME
from vitedge.support.messages import track

# More images, or more of their tiles, are not read. So no cost grows with the data.
MAX_INPUTS, MAX_SAMPLES = 1000, 60_000
IN_A_TRIAL_BANK = 150
# The bank's size also follows the input's patches, which keeps it cheap beside a small backbone.
MAX_CENTRES, CENTRES_PER_PATCH, SAMPLES_PER_CENTRE = 1024, 4, 24
ITERATIONS = 3
# A centre stays if so many images share it, or a tenth of them where they are few.
MIN_SUPPORT, IMAGES_PER_SUPPORT = 8, 10
MIN_PAINTED, MAX_PAINTED, PATCHES_OF_PAINTED, VISIBLE_LEVELS = 96, 256, 48, 4
HIDDEN, STEPS, GOOD_ROWS, FLAWED_ROWS, RATE, DECAY = 128, 150, 896, 128, 4e-3, 0.1
WORST_SHARE = 0.01
# From a batch of inputs to their features.
Run = Callable[[np.ndarray], Tensor]
ROWS_AT_ONCE = 2048
TINY = 1e-12


def described(features: Tensor) -> Tensor:
    """From (inputs, channels, rows, columns) to the directions (inputs, patches, channels)."""
    return (features / (features.square().sum(1, keepdim=True) + TINY).sqrt()).flatten(2).mT


@dataclass(frozen=True)
class Bank:
    """The discriminator has a `hidden` layer, and one that gives its `suspicion` of a patch."""

    centres: Tensor
    hidden: nn.Linear
    suspicion: nn.Linear

    @classmethod
    def fitted(
        cls, run: Run, goods: Sequence[ImageFile], framing: Preprocessing, most: int | None = None
    ) -> Self:
        """With at `most` so many centres. An equal share of each image's patches is sampled."""
        random, share, samples = torch.Generator().manual_seed(0), -(-MAX_SAMPLES // len(goods)), []
        for inputs in _inputs_of(goods, framing, "Reading good parts", MAX_INPUTS):
            patches = described(run(inputs))
            samples.append(_some(patches.flatten(0, 1), share, random))
        most = most_centres(patches.shape[1], most)
        centres, rows = _shared_centres(samples, most, random), torch.cat(samples)
        flawed, around = _painted_patches(run, goods, framing, random)
        hidden, last = _discriminator(torch.cat([rows, around]), flawed, random)
        # Among good patches it then averages 0, and varies as much as their distances do.
        logits = last(hidden(rows).relu())
        scale = _nearest(rows, centres)[0].std(correction=0) / (logits.std(correction=0) + TINY)
        suspicion = linear_from(scale * last.weight, scale * (last.bias - logits.mean()))
        return cls(centres, hidden, suspicion)

    @property
    def weights(self) -> int:
        return self.centres.numel() + self.hidden.weight.numel() + self.suspicion.weight.numel()

    def scores(self, features: Tensor) -> Tensor:
        """One for each input."""
        rows = (patches := described(features)).flatten(0, 1)
        suspected: Tensor = self.suspicion(self.hidden(rows).relu()).relu()
        each = _nearest(rows, self.centres)[0] + suspected[:, 0]
        return each.view(len(patches), -1).topk(_worst(patches.shape[1])).values.mean(1)

    def scores_of(self, run: Run, images: Sequence[ImageFile], framing: Preprocessing) -> Tensor:
        inputs = _inputs_of(images, framing, "Scoring by a bank")
        return torch.stack([self.scores(run(each)).max() for each in inputs])

    def add_to(self, model: onnx.ModelProto) -> list[str]:
        """Its features give way to a score and a map. Give the layers to keep in float32."""
        graph, [output] = Graph.extending(model, "bank"), model.graph.output
        _, _, rows, columns = (side.dim_value for side in output.type.tensor_type.shape.dim)
        rename_value(model.graph, output.name, features := "bank/features")
        del model.graph.output[:]
        with graph.in_float32():
            patches = graph.transpose(graph.op("Reshape", features, [0, 0, -1]), 0, 2, 1)
            lengths = graph.op("Sqrt", graph.op("Add", _squares(graph, patches), TINY))
            patches = graph.op("Div", patches, lengths)
            products = graph.op("MatMul", patches, (2 * self.centres.T).contiguous())
            nearness = graph.op("Add", products, -self.centres.square().sum(1))
            nearest = graph.reduce("ReduceMax", nearness, 2)
            distances, suspected = graph.op("Sub", _squares(graph, patches), nearest), patches
            for layer in (self.hidden, self.suspicion):
                suspected = graph.op("Relu", write_linear(graph, layer, suspected))
            scores = graph.op("Reshape", graph.op("Add", distances, suspected), [0, -1])
            worst, _ = graph.op_with_outputs(2, "TopK", scores, [_worst(rows * columns)], axis=1)
            graph.reduce("ReduceMean", worst, 1)
        graph.append_to(model, SCORE_NAME, 1)
        laid_out = Graph.extending(model, "bank_map")
        laid_out.op("Reshape", scores, [0, 1, rows, columns])
        laid_out.append_to(model, MAP_NAME, 1, rows, columns)
        return float32_layers(graph.nodes)


def most_centres(patches: int, limit: int | None) -> int:
    return min(limit or MAX_CENTRES, CENTRES_PER_PATCH * patches)


def _shared_centres(samples: Sequence[Tensor], most: int, random: torch.Generator) -> Tensor:
    """By Lloyd's algorithm, from a random start. Each of the `samples` is of one image."""
    rows = torch.cat([*samples])
    count = min(most, -(-len(rows) // SAMPLES_PER_CENTRE))
    centres = _some(rows, count, random)
    for _ in range(ITERATIONS):
        _, owners = _nearest(rows, centres)
        sizes = owners.bincount(minlength=count)[:, None]
        sums = torch.zeros_like(centres).index_add_(0, owners, rows)
        centres = torch.where(sizes > 0, sums / sizes, centres)
    by_image = torch.split(owners, [len(each) for each in samples])
    support = torch.cat([torch.unique(each) for each in by_image]).bincount(minlength=count)
    needed = min(MIN_SUPPORT, -(-len(samples) // IMAGES_PER_SUPPORT), int(support.max()))
    shared = centres[is_shared := support >= needed]
    # One that few images share fades into the nearest that many do. With a sudden cut, the rounding
    # of another target could take it away whole, and move a score by several percent.
    trust = ((support[is_shared] - needed + 1) / needed).clamp(max=1)[:, None]
    trusted = shared[trust[:, 0] == trust.max()]
    return shared.lerp(trusted[_nearest(shared, trusted)[1]], (1 - trust / trust.max()).sqrt())


def painted_inputs(goods: int) -> int:
    return min(max(goods, MIN_PAINTED), MAX_PAINTED)


def _painted_patches(
    run: Run, goods: Sequence[ImageFile], framing: Preprocessing, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Some that synthetic defects change, and some of the same inputs that lie clear of those."""

    def paint(number: int) -> tuple[np.ndarray, np.ndarray]:
        own, tiles = np.random.default_rng(number), _tiles_of(goods[number % len(goods)], framing)
        levels = tiles.at(*tiles.corners[own.integers(len(tiles.corners))])
        painted = with_any_defects(levels, own)
        return framing.from_levels(painted)[None], np.abs(painted - levels.astype(np.float32))

    flawed, around, count = [], [], painted_inputs(len(goods))
    for pixels, change in track(
        prefetch(paint, range(count)), "Reading synthetic defects", "images", count
    ):
        features, by_pixel = run(pixels), torch.from_numpy(change).mean(2)[None]
        by_patch = functional.adaptive_max_pool2d(
            functional.avg_pool2d(by_pixel, 2), (features.shape[2], features.shape[3])
        )
        [patches], nearby = described(features), functional.max_pool2d(by_patch, 3, 1, 1)
        flawed.append(_some(patches[by_patch.ravel() > VISIBLE_LEVELS], PATCHES_OF_PAINTED, random))
        around.append(_some(patches[nearby.ravel() <= VISIBLE_LEVELS], PATCHES_OF_PAINTED, random))
    return torch.cat(flawed), torch.cat(around)


@torch.enable_grad()
def _discriminator(good: Tensor, flawed: Tensor, random: torch.Generator) -> list[nn.Linear]:
    """It learns on standardised patches, and its first layer then takes that in."""
    mean, spread = good.mean(0), good.std(0, correction=0)
    spread = spread + spread.mean() / 10 + 1e-6
    shapes = (HIDDEN, len(mean)), (1, HIDDEN)
    starts = (torch.randn(x, generator=random) / math.sqrt(3 * x[1]) for x in shapes)
    first, last = (linear_from(each, torch.zeros(len(each))) for each in starts)
    network = nn.Sequential(first, nn.ReLU(), last).requires_grad_()
    optimiser = torch.optim.AdamW(network.parameters(), RATE, weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, STEPS)
    truth = (torch.arange(GOOD_ROWS + FLAWED_ROWS) >= GOOD_ROWS).float()[:, None]
    for _ in range(STEPS):
        sides = (good, GOOD_ROWS), (flawed, FLAWED_ROWS)
        rows = torch.cat([x[torch.randint(len(x), [n], generator=random)] for x, n in sides])
        logits = network(rows.sub_(mean).div_(spread))
        optimiser.zero_grad()
        torch.autograd.backward(functional.binary_cross_entropy_with_logits(logits, truth))
        optimiser.step()
        schedule.step()
    network.requires_grad_(False)
    return [linear_from(weight := first.weight / spread, first.bias - weight @ mean), last]


def _some(rows: Tensor, most: int, random: torch.Generator) -> Tensor:
    return rows[torch.randperm(len(rows), generator=random)[:most]]


def _nearest(rows: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """The squared distance of each row to its nearest centre, and which that is."""
    offsets = -centres.square().sum(1)
    found = [offsets.addmm(some, centres.T, alpha=2).max(1) for some in rows.split(ROWS_AT_ONCE)]
    nearness, owners = map(torch.cat, zip(*found, strict=True))
    return rows.square().sum(1) - nearness, owners


def _worst(patches: int) -> int:
    return math.ceil(WORST_SHARE * patches)


def _squares(graph: Graph, patches: str) -> str:
    return graph.reduce("ReduceSum", graph.op("Mul", patches, patches), 2)


def _inputs_of(
    images: Sequence[ImageFile], framing: Preprocessing, description: str, in_all: int | None = None
) -> Iterator[np.ndarray]:
    """A batch for each: its one input, or its tiles. Of those, about `in_all` may be drawn."""

    def load(image: ImageFile) -> np.ndarray:
        corners = (tiles := _tiles_of(image, framing)).corners
        order = np.random.default_rng(int(image.digest, 16)).permutation(len(corners))
        drawn = order[: in_all and -(-in_all // len(images))]
        return np.stack([framing.from_levels(tiles.at(*corners[at])) for at in drawn])

    return track(prefetch(load, images), description, "images", len(images))


def _tiles_of(image: ImageFile, framing: Preprocessing) -> Tiles:
    return Tiles.of(framing.region(framing.decode(image.path), str(image.path)), framing)


def features_from(engine: Runner, inputs: np.ndarray) -> Tensor:
    return torch.from_numpy(np.stack([engine.run_one(each) for each in inputs]))


def add_bank(
    file: Path, engine: Runner, goods: Sequence[ImageFile], card: Card
) -> tuple[Bank, list[str]]:
    """It is made of the features that this very file gives. With the layers to keep in float32."""
    bank = Bank.fitted(partial(features_from, engine), goods, card.preprocessing, card.bank_centres)
    pinned = bank.add_to(model := read_graph(file))
    save_graph(model, file)
    return bank, pinned
