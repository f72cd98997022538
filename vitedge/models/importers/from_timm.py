"""Models from timm: plain ViTs become ours, and the rest are wrapped."""

import math
import pickle
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from timm.layers.attention import Attention
from timm.layers.mlp import Mlp
from timm.layers.patch_embed import PatchEmbed
from timm.models.deit import VisionTransformerDistilled
from timm.models.levit import LevitDistilled
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from vitedge.models.importers.common import ViTTensors, check_logits, with_card
from vitedge.models.importers.levit import merge_timm_heads
from vitedge.models.importers.state_files import read_weights
from vitedge.models.importers.weights import WeightsUnavailableError, class_count, fill
from vitedge.models.model import Model
from vitedge.models.structure import WrappedStructure
from vitedge.models.vit import ViT
from vitedge.models.wrapped import Wrapped
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.errors import InputError, first_line

ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu"}
CROP_MODES = {"center": "cover", "squash": "squash", "border": "contain"}


def load(
    name: str,
    weights: Path | None = None,
    locator: str | None = None,
    arguments: dict[str, Any] | None = None,
) -> Model:
    """`locator` is timm's `hf-hub:` or `local-dir:` form, and `arguments` its config's."""
    if weights:
        tensors = read_weights(weights)
        module = _create(locator or name)
        classes = class_count(tensors, _head_name(module))
        if classes not in (None, module.num_classes):
            module = _create(locator or name, num_classes=classes)
        fill(module, tensors, weights)
    else:
        try:
            module = _create(locator or name, pretrained=True)
        except (OSError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
            raise WeightsUnavailableError(
                f"The weights of {name} cannot be downloaded or read ({first_line(error)}). "
                "Check the connection, or give a file with --weights."
            ) from error
    return convert(module, name, arguments)


def untrained(name: str) -> Model:
    """The architecture with seeded random weights, fit only for timing."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        module = _create(name).train()
        # With their initial statistics, activations dwindle to denormals, which time differently.
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.momentum = 1.0
        module(torch.randn(4, *module.pretrained_cfg["input_size"]))
    return convert(module, name, pretrained=False)


def convert(
    module: Any, name: str, arguments: dict[str, Any] | None = None, pretrained: bool = True
) -> Model:
    config = module.eval().pretrained_cfg
    if getattr(module, "in_chans", config["input_size"][0]) != 3:
        raise InputError(f"{name} does not take three channels. Choose a model for RGB images.")
    network: ViT | Wrapped
    if _is_plain_vit(module):
        network = _copy_vit(module)
        # Without a classifier we give the class token, where a distilled model would average two.
        is_bare = isinstance(module, VisionTransformerDistilled) and not module.num_classes
        source = (lambda x: module.forward_features(x)[:, 0]) if is_bare else module
        check_logits(network, source, name)
    else:
        if isinstance(module, LevitDistilled) and module.num_classes:
            arguments = (arguments or {}) | {"distilled": False}
            module = merge_timm_heads(module, arguments)
        structure = WrappedStructure(
            library="timm",
            architecture=config["architecture"],
            classes=module.num_classes,
            image_size=config["input_size"][1:],
            arguments={
                key: value for key, value in (arguments or {}).items() if key != "num_classes"
            },
        )
        network = Wrapped(structure, module)
    labels = config.get("label_names")
    if isinstance(labels, dict):
        labels = [labels.get(str(index), str(index)) for index in range(module.num_classes)]
    if labels and len(labels) != module.num_classes:
        labels = None
    preprocessing = _preprocessing(config, network.structure.image_size)
    return with_card(network, name, labels, preprocessing, config.get("license"), pretrained)


def _create(name: str, **options: Any) -> Any:
    try:
        return timm.create_model(name, exportable=True, **options)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"timm cannot build {name} ({first_line(error)}). "
            "Check its config.json, or upgrade timm."
        ) from error


def _head_name(module: Any) -> str:
    names = module.pretrained_cfg.get("classifier") or ""
    return names if isinstance(names, str) else str(names[0])


def _preprocessing(config: dict[str, Any], size: tuple[int, int]) -> Preprocessing:
    crop = config.get("crop_pct") or 0.875
    return Preprocessing(
        size=size,
        resize=(math.floor(size[0] / crop), math.floor(size[1] / crop)),
        mode=CROP_MODES[config.get("crop_mode") or "center"],
        interpolation=config["interpolation"],
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )


def _is_plain_vit(module: Any) -> bool:
    if type(module) not in (VisionTransformer, VisionTransformerDistilled):
        return False
    for block in module.blocks:
        if not (type(block) is Block and type(block.attn) is Attention and type(block.mlp) is Mlp):
            return False
    block = module.blocks[0]
    absent = [getattr(module.patch_embed, "norm", None), block.attn.q_norm, block.attn.norm]
    return (
        all(isinstance(layer, nn.Identity) for layer in (*absent, block.mlp.norm))
        and type(module.patch_embed) is PatchEmbed
        and module.global_pool in ("token", "avg")
        and not module.pool_include_prefix
        and module.pos_embed is not None
        and isinstance(_last_norm(module), nn.LayerNorm)
        and type(block.mlp.act).__name__ in ACTIVATIONS
        and len(set(module.patch_embed.patch_size)) == 1
    )


def _last_norm(module: Any) -> Any:
    return module.fc_norm if isinstance(module.norm, nn.Identity) else module.norm


def _copy_vit(module: Any) -> ViT:
    tensors = ViTTensors()
    tensors.layer("embed", module.patch_embed.proj)
    prefix = [getattr(module, name, None) for name in ("cls_token", "dist_token", "reg_token")]
    patches = module.patch_embed.num_patches
    tensors.tokens([token for token in prefix if token is not None], module.pos_embed[0], patches)
    if not isinstance(module.norm_pre, nn.Identity):
        tensors.layer("embed_norm", module.norm_pre)
    for index, block in enumerate(module.blocks):
        gains = getattr(block.ls1, "gamma", None), getattr(block.ls2, "gamma", None)
        tensors.packed_attention(index, block.attn.qkv.weight, block.attn.qkv.bias)
        tensors.block(index, gains, proj=block.attn.proj, fc1=block.mlp.fc1, fc2=block.mlp.fc2)
        tensors.block(index, norm1=block.norm1, norm2=block.norm2)
    tensors.layer("norm", norm := _last_norm(module))
    if module.num_classes:
        distilled = isinstance(module, VisionTransformerDistilled)
        tensors.heads([module.head, module.head_dist] if distilled else [module.head])
    act = module.blocks[0].mlp.act
    is_tanh = getattr(act, "approximate", "") == "tanh"
    averaged = "mean" if norm is module.norm else "mean_then_norm"
    return tensors.build(
        module.blocks[0].attn.head_dim,
        image_size=module.patch_embed.img_size,
        patch_size=module.patch_embed.patch_size[0],
        norm_eps=norm.eps,
        activation="gelu_tanh" if is_tanh else ACTIVATIONS[type(act).__name__],
        readout="tokens" if module.global_pool == "token" else averaged,
    )
