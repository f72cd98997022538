"""What importers share: copying a ViT's tensors into ours, proving the copy, and folding layers."""

import copy
from collections.abc import Callable
from typing import Any

import timm
import torch
from torch import Tensor, nn

from vitedge.models.card import Source, new_card
from vitedge.models.model import Model, weights_sha256
from vitedge.models.network import BlockStructure, PoolStructure, ViTStructure
from vitedge.models.vit import ViT, assemble
from vitedge.models.wrapped import Wrapped
from vitedge.runtime.inputs.images import LUMA_SHARES
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.messages import VitedgeError

LUMA = torch.tensor([LUMA_SHARES])
LOGIT_TOLERANCE = 1e-3


def first_convolution(module: nn.Module) -> nn.Conv2d | None:
    return next((each for each in module.modules() if isinstance(each, nn.Conv2d)), None)


def fold_colours(module: nn.Module, matrix: Tensor, offset: Tensor | None = None) -> None:
    """It took `matrix @ pixel + offset`, and now takes the pixel. An offset is wrong in padding."""
    first = first_convolution(module)
    assert first
    weight = first.weight.data
    if offset is not None:
        bias = weight.sum((2, 3)) @ offset + (0 if first.bias is None else first.bias.data)
        first.bias = nn.Parameter(bias, requires_grad=False)
    folded = (weight[:, :, None] * matrix[None, :, :, None, None]).sum(1)
    first.weight, first.in_channels = nn.Parameter(folded, requires_grad=False), 3
    part: Any
    for part in (*module.modules(), getattr(module, "config", None)):
        for name in ("num_channels", "in_chans"):
            if getattr(part, name, None) == 1:
                setattr(part, name, 3)


class ViTTensors:
    """Collects tensors under our names. Layers are any objects with a `weight` and a `bias`."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}

    def put(self, name: str, weight: Tensor, bias: Tensor | None, gain: Any = None) -> None:
        """`gain` is a layer scale, which folds into the layer before it."""
        weight = weight.flatten(1) if weight.ndim > 2 else weight
        bias = torch.zeros(len(weight)) if bias is None else bias
        if gain is not None:
            weight, bias = weight * gain[:, None], bias * gain
        self._tensors |= {f"{name}.weight": weight, f"{name}.bias": bias}

    def layer(self, name: str, source: Any, gain: Any = None) -> None:
        self.put(name, source.weight, source.bias, gain)

    def block(self, index: int, gains: tuple[Any, Any] = (None, None), **layers: Any) -> None:
        """`gains` are the layer scales after the attention and the MLP."""
        by_layer = dict(zip(("proj", "fc2"), gains, strict=True))
        for name, source in layers.items():
            self.layer(f"layers.{index}.{name}", source, by_layer.get(name))

    def packed_attention(self, index: int, weight: Tensor, bias: Tensor | None) -> None:
        for part, name in enumerate(("query", "key", "value")):
            part_bias = None if bias is None else bias.chunk(3)[part].clone()
            self.put(f"layers.{index}.{name}", weight.chunk(3)[part].clone(), part_bias)

    def tokens(self, prefix: list[Tensor], positions: Tensor, patches: int) -> None:
        """`positions` ends with the patches'. Prefix tokens that have none get zeros."""
        tokens = torch.cat([positions[None, :0], *prefix], dim=1)[0]
        prefix_positions = torch.zeros_like(tokens)
        prefix_positions[: len(positions) - patches] = positions[:-patches]
        self._tensors |= {"prefix": tokens, "prefix_positions": prefix_positions}
        self._tensors["positions"] = positions[-patches:].clone()

    def attention_pool(
        self, query: Tensor, keys: Tensor, values: Tensor, value_bias: Tensor | None, **layers: Any
    ) -> None:
        """`query` has a row for each head. The keys' bias changes no softmax."""
        by_head, proj = (*query.shape, -1), layers["proj"]
        scorers = (query[:, None] @ keys.reshape(by_head))[:, 0] * query.shape[1] ** -0.5
        self._tensors["pool.scorers"] = scorers
        self._tensors["pool.values"] = values.reshape(by_head).mT.contiguous()
        bias = proj.bias if value_bias is None else proj.bias + proj.weight @ value_bias
        self.put("pool.proj", proj.weight, bias)
        self.layer("pool.norm", layers["norm"])
        self.layer("pool.fc1", layers["mlp"].fc1)
        self.layer("pool.fc2", layers["mlp"].fc2)

    def heads(self, heads: list[Any]) -> None:
        """A distilled model averages two classifiers; that is one over both tokens."""
        weight = torch.cat([head.weight for head in heads], dim=1) / len(heads)
        bias = None if heads[0].bias is None else torch.stack([head.bias for head in heads]).mean(0)
        self.put("head", weight, bias)

    def build(self, head_width: int, readout: str = "tokens", **facts: Any) -> ViT:
        tensors = {name: tensor.detach().float() for name, tensor in self._tensors.items()}
        depth = sum(name.endswith("query.bias") for name in tensors)
        blocks = tuple(
            BlockStructure(
                heads=len(tensors[f"layers.{index}.query.bias"]) // head_width,
                head_width=head_width,
                mlp_width=len(tensors[f"layers.{index}.fc1.bias"]),
            )
            for index in range(depth)
        )
        prefix_tokens, width = tensors["prefix"].shape
        head = tensors.get("head.weight", torch.empty(0, width))
        if readout == "attention":
            heads, hidden = len(tensors["pool.scorers"]), len(tensors["pool.fc1.bias"])
            facts["pool"] = PoolStructure(heads=heads, mlp_width=hidden)
        structure = ViTStructure(
            width=width,
            classes=len(head),
            blocks=blocks,
            prefix_tokens=prefix_tokens,
            readout_tokens=head.shape[1] // width if readout == "tokens" else min(prefix_tokens, 1),
            readout=readout,
            has_class_token=readout.startswith("tokens"),
            has_embed_norm="embed_norm.weight" in tensors,
            **facts,
        )
        return assemble(structure, tensors)


def check_logits(network: ViT, source: Callable[[Tensor], Tensor], name: str) -> None:
    pixels = torch.randn(1, 3, *network.image_size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = source(pixels)
        difference = float((network(pixels) - expected).abs().max())
    if not difference <= LOGIT_TOLERANCE * float(expected.abs().max()):
        raise VitedgeError(
            f"Our copy of {name} differs from the source by {difference:.2g} in its logits, so it "
            "has a part that vitedge does not model, or weights that are not finite. "
            "Choose another model."
        )


def with_card(
    network: ViT | Wrapped,
    name: str,
    labels: list[str] | None,
    preprocessing: Preprocessing,
    licence: str | None,
    pretrained: bool = True,
) -> Model:
    source = Source(
        name=name, sha256=weights_sha256(network), licence=licence, pretrained=pretrained
    )
    return Model(network, new_card(network.structure.classes, labels, preprocessing, source))


def merge_timm_heads(module: Any, arguments: dict[str, Any]) -> Any:
    """`arguments` build the same architecture without its second head."""
    config = module.pretrained_cfg
    settings: dict[str, Any] = arguments | {"num_classes": module.num_classes, "exportable": True}
    merged: Any = timm.create_model(config["architecture"], **settings)
    merged.pretrained_cfg = config
    merged.load_state_dict(module.state_dict(), strict=False)
    _average_into(merged.head.bn, merged.head.linear, [module.head, module.head_dist])
    return merged.eval()


def merge_transformers_heads(source: Any) -> Any:
    from transformers import LevitForImageClassification

    merged: Any = LevitForImageClassification(copy.deepcopy(source.config))
    merged.levit, heads = source.levit, [source.classifier, source.classifier_distill]
    _average_into(merged.classifier.batch_norm, merged.classifier.linear, heads)
    return merged.eval()


@torch.no_grad()
def _average_into(norm: nn.BatchNorm1d, linear: nn.Linear, heads: list[nn.Module]) -> None:
    """Each head is a batch norm and a linear layer, so its answers for unit vectors define it."""
    units = torch.cat([torch.eye(linear.in_features), torch.zeros(1, linear.in_features)])
    answers = torch.stack([head(units) for head in heads]).mean(0)
    norm.reset_parameters()
    norm.weight.fill_((1 + norm.eps) ** 0.5)
    linear.weight.copy_((answers[:-1] - answers[-1]).T)
    linear.bias.copy_(answers[-1])
