"""Fusing branches and norms that serve only training, as in RepVGG (Ding et al., 2021).

A checkpoint keeps them apart, unless its weights came fused. The exported graph is always fused.
"""

import copy
from typing import Any

import torch
from torch import nn

FUSED = "is_fused_by_vitedge"
# What timm's modules that can fuse themselves have.
TIMM_METHODS = ("fuse", "reparameterize", "switch_to_deploy")


def fused(module: nn.Module) -> nn.Module:
    """A copy that gives the same answers with fewer layers, or else `module` itself."""
    parts = list(module.modules())
    can_fuse = any(_fuses_itself(part) or _is_normed_linear(part) for part in parts)
    if not can_fuse or any(map(is_marked_fused, parts)):
        return module
    from timm.utils.model import reparameterize_model

    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):  # new layers draw random weights
            module = reparameterize_model(copy.deepcopy(module).eval(), inplace=True)
    except AttributeError:  # the user has fused it, and its branches are gone
        return module
    vars(module)[FUSED] = True
    part: Any
    for part in list(filter(_is_normed_linear, module.modules())):
        part.linear = nn.utils.fuse_linear_bn_eval(part.linear, part.batch_norm)
        part.batch_norm = nn.Identity()
    return module.eval().requires_grad_(False)


def is_marked_fused(module: nn.Module) -> bool:
    return FUSED in vars(module)


def _fuses_itself(part: nn.Module) -> bool:
    return any(hasattr(type(part), method) for method in TIMM_METHODS)


def _is_normed_linear(part: nn.Module) -> bool:
    """Of Hugging Face's LeViT. The tracer folds a batch norm only into a convolution."""
    return type(part).__name__ == "MLPLayerWithBN"
