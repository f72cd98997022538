"""Knowledge distillation (Hinton et al., 2015), with the hints of FitNets (Romero et al., 2015).

Any network can teach any other of the same classes. Our hints need no adapter: the teacher's tokens
are merged just as the student merged its own.

A quantized student also learns its scales, by LSQ (Esser et al., 2020). Ours learns each scale's
logarithm, in place of scaling its gradient. `models/quantization.py` has the gradient itself.
"""

import copy
import shutil
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn import functional

from vitedge.data.folders import ImageFile
from vitedge.models.graphs.quantized import QuantizedGraph
from vitedge.models.model import Model
from vitedge.models.network import Network, ViTStructure
from vitedge.models.quantization import QuantLinear, Scheme, per_channel
from vitedge.models.vit import Features, ViT
from vitedge.models.wrapped import LEVELS, Wrapped
from vitedge.runtime.cache import existing_root
from vitedge.support.cache import Cache
from vitedge.support.messages import InputError
from vitedge.training.loop import Objective
from vitedge.training.settings import (
    Augmentation,
    BatchSize,
    Epochs,
    NonNegative,
    Share,
    Training,
    View,
    groups_by_depth,
    parameter_groups,
)
from vitedge.training.teach import lesson_for

MAX_CACHED_BYTES = 16e9
# These read one tensor, which the exported graph rounds once for all three.
SHARED_INPUTS = {"query": "key", "value": "key"}
RATE = 3e-5
# A scale may change by about this share in each step.
STEP_SIZE_RATE = 1e-3
BLOCK_WEIGHT = 3.0
# Folded norms and equalisation leave rows of any size. Each learns as if its largest weight were
# this, as a ViT's roughly are, so that one rate suits both.
ORDINARY_REACH = 0.2


class Teacher:
    """It keeps a copy of `model`, so the passes may go on to change that into the student."""

    def __init__(self, model: Model) -> None:
        self.model = copy.deepcopy(model)
        # Passes change blocks in place, so each student block can be traced to its origin.
        blocks = model.network.blocks if isinstance(model.network, ViT) else ()
        for index, block in enumerate(blocks):
            block.origin = index
        self._cache: Cache | None = None
        self._room = 0.0

    def shares_blocks_with(self, student: Model) -> bool:
        """Whether the student's tokens are meant to be the teacher's, block by block."""
        return isinstance(student.network, ViT) and student.card.source == self.model.card.source

    @contextmanager
    def caching(self, *inputs: object) -> Iterator[None]:
        """`inputs` decide what it is shown and asked. A training that is cut short keeps them."""
        self._cache = cache = Cache("teacher", self.model.identity(), inputs)
        with suppress(OSError):
            self._room = min(MAX_CACHED_BYTES, shutil.disk_usage(existing_root()).free / 2)
        yield
        self._cache = None
        shutil.rmtree(cache.folder, ignore_errors=True)

    @torch.no_grad()
    def outputs(
        self, views: Sequence[View], pixels: Tensor, blocks: Sequence[int], is_met_again: bool
    ) -> dict[str, Tensor]:
        """`logits`, `features`, and the tokens after each of `blocks`, under its number.

        They are in half precision whether or not they were cached, so the cache changes no result.
        """
        cache = self._cache
        rows = [load(entry) for view in views if cache and (entry := cache.get(view.name))]
        if len(rows) == len(views):
            found = {key: torch.stack([row[key].float() for row in rows]) for key in rows[0]}
        else:
            found = {key: x.half().contiguous() for key, x in self._run(pixels, blocks).items()}
            if cache and is_met_again and self._room > 0:
                self._room -= sum(value.nbytes for value in found.values())
                for at, view in enumerate(views):
                    cache.put(view.name, save({key: found[key][at].cpu() for key in found}))
        return {key: value.to(pixels.device).float() for key, value in found.items()}

    def _run(self, pixels: Tensor, blocks: Sequence[int]) -> dict[str, Tensor]:
        self.model.network.to(pixels.device)
        if not blocks:
            return _ends(*self.model.network.features_and_logits(pixels))
        network, found = self.model.vit, {}
        for index, output in enumerate(network.block_outputs(pixels)):
            if index in blocks:
                found[str(index)] = _unmerged(output)
        features = network.read_out(output)
        return found | _ends(features, network.logits(features))


def _ends(features: Tensor, logits: Tensor) -> dict[str, Tensor]:
    """A map of features is large, and is never matched."""
    return {"logits": logits} | ({"features": features} if features.ndim < 4 else {})


def normalised(tokens: Tensor) -> Tensor:
    """As the next block reads them. The few huge tokens then count no more than the rest."""
    return functional.layer_norm(tokens.float(), tokens.shape[-1:])


def _unmerged(output: Features) -> Tensor:
    """A token for every patch, even if the teacher itself merges."""
    tokens, members = normalised(output.tokens), output.members
    return tokens if members is None else members.mT @ tokens


class Scale(NamedTuple):
    """A module's buffer of that `name`. Those with one `owner` stay equal."""

    module: nn.Module
    name: str
    scheme: Scheme
    owner: Hashable


def linear_scales(network: Network) -> Iterator[Scale]:
    for name, layer in network.linears():
        block, _, part = name.rpartition(".")
        owners = {"weight_scale": name, "input_scale": block + SHARED_INPUTS.get(part, part)}
        for kind, owner in owners.items():
            if isinstance(layer, QuantLinear) and hasattr(layer, kind):
                yield Scale(layer, kind, layer.quantization.scheme, (kind, owner))


def graph_scales(graph: QuantizedGraph) -> list[Scale]:
    layers = [Scale(x, "weight_scale", x.scheme, x) for x in graph.layers if x.rounding]
    learned = (each for each in graph.roundings.values() if not each.is_fixed)
    return layers + [Scale(each, "scale", each.scheme, each) for each in learned]


class StepSizes(nn.Module):
    """Each scale is the one from calibration times exp(change), so one rate suits them all."""

    def __init__(self, scales: Iterable[Scale]) -> None:
        super().__init__()
        self.changes = nn.ParameterList()
        self._scales: list[tuple[Scale, torch.Tensor, int]] = []
        places: dict[Hashable, int] = {}
        for scale in scales:
            start = getattr(scale.module, scale.name)
            if scale.owner not in places:
                places[scale.owner] = len(self.changes)
                is_single = scale.scheme.precision == "fp8"
                self.changes.append(torch.zeros(() if is_single else start.shape))
            self._scales.append((scale, start, places[scale.owner]))

    def install(self) -> None:
        """Write the present scales into the layers, whose own quantizer then uses them."""
        for scale, start, place in self._scales:
            change = self.changes[place]
            learned = start.to(change.device) * change.exp()
            setattr(scale.module, scale.name, scale.scheme.usable(learned))


class DistillConfig(Training):
    """`labels` is the share of the loss that the images' labels get.

    Each of `images` is seen in as many `views`, in turn, so the teacher answers only that often.
    """

    by: Literal["logits", "blocks"] = "blocks"
    labels: Share = 0.0
    temperature: float = Field(2.0, gt=0, le=100, strict=True)
    images: int | None = Field(None, ge=2, strict=True)
    views: int = Field(2, ge=1, strict=True)
    epochs: Epochs = 4
    batch_size: BatchSize = 4
    weight_decay: NonNegative = 0.0
    warmup: Share = 0.05
    augment: tuple[Augmentation, ...] = ("flip", "crop")


class Distillation(Objective):
    """A quantized student also learns its scales. `blocks` are the teacher's that it matches."""

    def __init__(
        self, model: Model, teacher: Teacher, settings: DistillConfig, images: Sequence[ImageFile]
    ) -> None:
        super().__init__(model, settings)
        ours, theirs = model.card, teacher.model.card
        if not ours.has_classes_of(theirs):
            raise InputError(
                f"{theirs.source.name} has other classes than {ours.source.name}, so it cannot "
                "teach it. Fine-tune both on the same classes."
            )
        self._teacher, self._config = teacher, settings
        self.step_sizes = StepSizes(linear_scales(model.network))
        by_blocks = settings.by == "blocks" and teacher.shares_blocks_with(model)
        self.blocks = _matching_blocks(model.vit) if by_blocks else []
        is_same = _same_head(model.network, teacher.model.network)
        self._has_same_features = is_same and not self.task.is_dense
        self._truth_of = lesson_for(model).truth_of(images if settings.labels else [], settings)

    def groups(self) -> list[dict[str, Any]]:
        groups = self._weight_groups()
        if scales := list(self.step_sizes.parameters()):
            groups.append({"params": scales, "weight_decay": 0, "lr": STEP_SIZE_RATE})
        return groups

    def view_number(self, epoch: int) -> int:
        return epoch % self._config.views

    def inputs(self, view: View) -> tuple[np.ndarray, ...]:
        ours, theirs = self.model.card.preprocessing, self._teacher.model.card.preprocessing
        picture = view.picture(ours, self.settings)
        return ours.normalised(picture), theirs.normalised(picture)

    def forward(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        config = self._config
        is_met_again = views[0].number + config.views < config.epochs
        wanted = self._teacher.outputs(views, inputs[1], self.blocks, is_met_again)
        self._install()
        features, logits, losses = self._run_student(inputs[0], wanted)
        logits = logits.float()
        losses = losses + self.task.divergence(wanted["logits"], logits, config.temperature)
        if self._has_same_features:
            theirs = wanted["features"]
            losses = losses + (features - theirs).square().mean(1) / theirs.square().mean(1)
        return self._with_labels(losses, logits, views)

    def validate(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        wanted = self._teacher.outputs(views, inputs[1], self.blocks, True)["logits"]
        self._install()
        logits = self._logits(inputs[0])
        losses = self.task.divergence(wanted, logits, self._config.temperature)
        agrees = self.task.agreement(logits, wanted)
        return torch.stack([self._with_labels(losses, logits, views), 100.0 * agrees], dim=1)

    def validation_metrics(self, rows: Tensor, images: Sequence[ImageFile]) -> tuple[float, float]:
        """An answer is right if it is the teacher's."""
        loss, agreement = rows.mean(0).tolist()
        return loss, agreement

    def finish(self) -> None:
        super().finish()
        self._install()
        self._teacher.model.network.cpu()

    def _weight_groups(self) -> list[dict[str, Any]]:
        network = self.network.requires_grad_()
        # While the features are to match, the head that reads them is right as it is.
        if self._has_same_features and not self._config.labels:
            self.model.head[1].requires_grad_(False)
        return parameter_groups(network, self.settings, RATE)

    def _install(self) -> None:
        """Write what has been learned into the student's layers."""
        self.step_sizes.install()

    def _logits(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.network(pixels)
        return logits

    def _run_student(self, pixels: Tensor, wanted: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Its features, its logits, and the losses of its blocks."""
        losses = pixels.new_zeros(len(pixels))
        if not self.blocks:
            return *self.network.features_and_logits(pixels), losses
        network = self.model.vit
        outputs = list(network.block_outputs(pixels, trimmed=True))
        for output, block in zip(outputs, self.blocks, strict=False):
            errors = normalised(output.tokens) - self._aligned(wanted[str(block)], output)
            losses = losses + BLOCK_WEIGHT * errors.square().mean((1, 2)) / len(self.blocks)
        features = network.read_out(outputs[-1])
        return features, network.logits(features), losses

    @cached_property
    def _structures(self) -> tuple[ViTStructure, ViTStructure]:
        return self._teacher.model.vit.structure, self.model.vit.structure

    def _aligned(self, tokens: Tensor, output: Features) -> Tensor:
        """The teacher's tokens on the student's grid, and merged as the student merged its own."""
        theirs, ours = self._structures
        if theirs.grid != ours.grid:
            prefix, patches = tokens[:, : ours.prefix_tokens], tokens[:, ours.prefix_tokens :]
            plane = functional.adaptive_avg_pool2d(patches.mT.unflatten(2, theirs.grid), ours.grid)
            tokens = torch.cat([prefix, plane.flatten(2).mT], dim=1)
        return normalised(tokens if (members := output.members) is None else members @ tokens)

    def _with_labels(self, losses: Tensor, logits: Tensor, views: Sequence[View]) -> Tensor:
        if not (share := self._config.labels):
            return losses
        truth = torch.stack([self._truth_of(view, logits.shape[2:]) for view in views])
        return losses.lerp(self.task.loss(logits, truth.to(logits.device)), share)


def _same_head(student: Network, teacher: Network) -> bool:
    """One that was fitted anew reads features that are no longer meant to be the teacher's."""
    ours, theirs = student.classifier(), teacher.classifier()
    return bool(ours and theirs and torch.equal(ours[1].weight, theirs[1].weight))


def _matching_blocks(student: ViT) -> list[int]:
    """The teacher's block for each of the student's, which also replaces any dropped after it."""
    origins = [block.origin for block in student.blocks]
    ends = [later - 1 for later in origins[1:]]
    return ends if student.readout == "tokens" else [*ends, origins[-1]]


class WeightChanges(nn.Module):
    """What is added to each layer's weight and bias."""

    def __init__(self, graph: QuantizedGraph) -> None:
        super().__init__()
        self._starts = [(layer, layer.weight, layer.bias) for layer in graph.layers]
        self.weights = nn.ParameterList(torch.zeros_like(each.weight) for each in graph.layers)
        self.biases = nn.ParameterList(torch.zeros_like(each.bias) for each in graph.layers)

    def install(self) -> None:
        for at, (layer, weight, bias) in enumerate(self._starts):
            weight, bias = (each.to(self.weights[at].device) for each in (weight, bias))
            unit = per_channel(weight.flatten(1).abs().amax(1), weight) / ORDINARY_REACH
            layer.weight, layer.bias = weight + unit * self.weights[at], bias + self.biases[at]


class GraphQat(Distillation):
    """The float module is left as it was. Only the graph's layers and scales learn."""

    def __init__(
        self, model: Model, teacher: Teacher, settings: DistillConfig, images: Sequence[ImageFile]
    ) -> None:
        super().__init__(model, teacher, settings, images)
        assert isinstance(model.network, Wrapped)
        self.student, self._set_quantized = model.network.simulation, model.network.set_quantized
        if unknown := ", ".join(self.student.graph.opaque):
            raise InputError(
                f"`qat` cannot train {model.card.source.name}, as no gradient passes its operator "
                f"{unknown}. Use `distill` before `quantize`."
            )
        self.step_sizes = StepSizes(graph_scales(self.student))
        self.changes = WeightChanges(self.student)
        self._has_same_features = False

    def _weight_groups(self) -> list[dict[str, Any]]:
        count, found = len(self.student.layers), []
        for at, each in enumerate(self.student.layers):
            depth = (count - 1 - at) * LEVELS // count
            bias = self.changes.biases[at].requires_grad_(bool(each.layer.bias_name))
            found += [(self.changes.weights[at], depth, True), (bias, depth, False)]
        return groups_by_depth(found, self.settings, RATE)

    def _install(self) -> None:
        super()._install()
        self.changes.install()

    def _logits(self, pixels: Tensor) -> Tensor:
        return self.student.forward(pixels)

    def _run_student(self, pixels: Tensor, wanted: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return (logits := self._logits(pixels)), logits, pixels.new_zeros(len(pixels))

    def finish(self) -> None:
        super().finish()
        self._set_quantized(self.student)
