"""A distilled LeViT averages two heads. As one head, they can be quantized and fitted anew."""

import copy
from typing import Any

import timm
import torch
from torch import nn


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
