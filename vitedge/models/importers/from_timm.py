"""Models from timm: plain ViTs become ours, and the rest are wrapped."""

import math
import pickle
import re
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from timm.layers.attention import Attention
from timm.layers.attention_pool import AttentionPoolLatent
from timm.layers.mlp import Mlp
from timm.layers.patch_embed import PatchEmbed
from timm.models.deit import VisionTransformerDistilled
from timm.models.levit import LevitDistilled
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from vitedge.models.card import as_backbone, new_card
from vitedge.models.importers.common import (
    LUMA,
    ViTTensors,
    check_logits,
    first_convolution,
    fold_colours,
    merge_timm_heads,
    with_card,
)
from vitedge.models.importers.state_files import (
    Recorded,
    State,
    Weights,
    is_matrix,
    origin_of,
    read_weights,
    recorded,
)
from vitedge.models.importers.transformers_vits import as_pair
from vitedge.models.importers.weights import (
    WeightsUnavailableError,
    adapter_classes,
    as_architecture,
    class_count,
    fill,
    merged,
    size_from_positions,
    with_prefix_of,
)
from vitedge.models.model import Model
from vitedge.models.network import WrappedStructure
from vitedge.models.vit import ViT
from vitedge.models.wrapped import Wrapped, fused, is_marked_fused
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.messages import InputError, first_line, log

ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu"}
PLAIN_TYPES = VisionTransformer, VisionTransformerDistilled
# With these, timm would read files or build no classifier.
LOADING_OPTION = re.compile(
    "pretrained|checkpoint|cache|features_only|scriptable|exportable|num_cl"
)
CROP_MODES = {"center": "cover", "squash": "squash", "border": "contain"}


def load(
    name: str,
    weights: Weights | None = None,
    locator: str | None = None,
    arguments: dict[str, Any] | None = None,
    size: tuple[int, int] | None = None,
    adapter: Path | None = None,
) -> Model:
    """`locator` is timm's `hf-hub:` or `local-dir:` form, and `arguments` its config's."""
    if weights is not None:
        module, changed = _with_weights(locator or name, weights, size)
        arguments = (arguments or {}) | changed
    else:
        try:
            module = _create(locator or name, pretrained=True)
        except (OSError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
            raise WeightsUnavailableError(
                f"The weights of {name} cannot be downloaded or read ({first_line(error)}). "
                "Check the connection, or give a file with --weights."
            ) from error
    if adapter:
        classes = adapter_classes(adapter, _head_name(module))
        if classes is not None:  # a head of its own, whose classes are not the base's
            module.reset_classifier(classes)
            module.pretrained_cfg.pop("label_names", None)
        module = merged(module, adapter)
    return convert(module, name, arguments)


def _with_weights(
    name: str, weights: Weights, size: tuple[int, int] | None
) -> tuple[Any, dict[str, Any]]:
    """The architecture as these weights have it, and the arguments that changed it."""
    module: Any = _create(name)
    origin, stored = origin_of(weights), read_weights(weights)
    changed = _variant_in(with_prefix_of(stored, module.state_dict()), module)
    changed |= _recorded_arguments(recorded(weights), module, origin)
    module = _create(name, **changed) if changed else module
    names = with_prefix_of(stored, module.state_dict()).keys()
    state = (as_fused := fused(module)).state_dict()
    is_fused = len(names - state.keys()) < len(names - module.state_dict().keys())
    head = _head_name(module)
    if is_fused:
        module = as_fused
        if module.num_classes and f"{head}.weight" not in state:  # fusing has renamed it
            head = [x for x in state if is_matrix(x, state[x])][-1].removesuffix(".weight")
    tensors = as_architecture(stored, module, head, origin)
    own = getattr(module, "pos_embed", None)
    if type(module) in PLAIN_TYPES and own is not None and "pos_embed" in tensors:
        patches = module.patch_embed.num_patches + tensors["pos_embed"].shape[1] - own.shape[1]
        patch = module.patch_embed.patch_size[0]
        if patches != module.patch_embed.num_patches or (size and size[0] != size[1]):
            changed["img_size"] = size_from_positions(patches, patch, size, origin)
    elif size and module.pretrained_cfg.get("fixed_input_size"):
        changed["img_size"] = size
    classes = class_count(tensors, head)
    body = {name for name in module.state_dict() if not name.startswith(f"{head}.")}
    if module.num_classes and set(tensors) == body:
        log.warning("%s has no classifier, so it is read as a backbone.", origin)
        classes = 0
    if changed or classes not in (None, module.num_classes):
        module = _create(
            name, num_classes=module.num_classes if classes is None else classes, **changed
        )
        module = fused(module) if is_fused else module
    fill(module, tensors, origin)
    return module, changed


def _variant_in(tensors: State, module: Any) -> dict[str, Any]:
    """The arguments with which a plain ViT gets these names, as it does in MAE's fine-tuning."""
    own, changed = module.state_dict(), dict[str, Any]()
    if type(module) is not VisionTransformer or "blocks.0.norm1.weight" not in tensors:
        return changed
    has_class_token, norms_the_mean = "cls_token" in tensors, "fc_norm.weight" in tensors
    if norms_the_mean != ("fc_norm.weight" in own):
        changed |= {"global_pool": "avg" if norms_the_mean else "token", "fc_norm": norms_the_mean}
    if "cls_token" in own and not has_class_token:
        changed |= {"class_token": False, "global_pool": "avg", "fc_norm": norms_the_mean}
    if "blocks.0.ls1.gamma" in tensors and "blocks.0.ls1.gamma" not in own:
        changed["init_values"] = 1.0
    return changed


def _recorded_arguments(found: Recorded, module: Any, origin: str) -> dict[str, Any]:
    """Twins may have the same tensors, and yet pad, pool or activate otherwise."""
    named, own = (found.architecture or "").partition(".")[0], module.pretrained_cfg["architecture"]
    if named != own and timm.is_model(named):
        raise InputError(
            f"{origin} records that it was trained as {named}, and MODEL is {own}. Give "
            f"{found.architecture} as MODEL."
        )
    for key, value in found.arguments.items():
        if LOADING_OPTION.match(str(key)) or not isinstance(
            value, str | int | float | list | tuple
        ):
            raise InputError(
                f"{origin} records the model's argument `{key}`, which vitedge does not pass on. "
                "Give the module itself, from Python."
            )
    return dict(found.arguments)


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
    config, arguments = module.eval().pretrained_cfg, arguments or {}
    channels = first.in_channels if (first := first_convolution(module)) else 3
    if channels == 1:
        fold_colours(module, LUMA)
        arguments = arguments | {"in_chans": 3}
    elif getattr(module, "in_chans", config["input_size"][0]) != 3 and channels != 3:
        raise InputError(
            f"{name} does not take three channels, or one. Choose a model for RGB or grey images."
        )
    network: ViT | Wrapped
    if is_plain_vit(module):
        network = copy_vit(module)
        # Without a classifier we give the class token, where a distilled model would average two.
        is_bare = isinstance(module, VisionTransformerDistilled) and not module.num_classes
        source = (lambda x: module.forward_features(x)[:, 0]) if is_bare else module
        check_logits(network, source, name)
    else:
        if isinstance(module, LevitDistilled) and module.num_classes:
            arguments = arguments | {"distilled": False}
            module = merge_timm_heads(module, arguments)
        structure = WrappedStructure(
            library="timm",
            architecture=config["architecture"],
            classes=module.num_classes,
            is_fused=is_marked_fused(module),
            image_size=as_pair(arguments.get("img_size") or config["input_size"][1:]),
            arguments={key: value for key, value in arguments.items() if key != "num_classes"},
        )
        network = Wrapped(structure, module)
    preprocessing = preprocessing_of(config, network.structure.image_size)
    model = with_card(network, name, None, preprocessing, config.get("license"), pretrained)
    take_classes(model, module)
    return model


def take_classes(model: Model, module: Any) -> None:
    """What its config says of its outputs."""
    labels, count = module.pretrained_cfg.get("label_names"), module.num_classes
    if isinstance(labels, dict):
        labels = [labels.get(str(index), str(index)) for index in range(count)]
    if labels and len(labels) == count:
        model.card = new_card(count, labels, model.card.preprocessing, model.card.source)
    elif _ends_in_projection(module):
        as_backbone(model.card)


def _ends_in_projection(module: Any) -> bool:
    """timm holds that of a CLIP image tower as its head, unless it was fine-tuned."""
    config, tag = module.pretrained_cfg, module.pretrained_cfg.get("tag")
    is_tower = "_clip_" in config.get("architecture", "") and tag and "ft_" not in tag
    return bool(is_tower and module.num_classes == config.get("num_classes"))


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


def preprocessing_of(config: dict[str, Any], size: tuple[int, int]) -> Preprocessing:
    crop = config.get("crop_pct") or 0.875
    return Preprocessing(
        size=size,
        resize=(math.floor(size[0] / crop), math.floor(size[1] / crop)),
        mode=CROP_MODES[config.get("crop_mode") or "center"],
        interpolation=config["interpolation"],
        mean=(tuple(config["mean"]) * 3)[:3],
        std=(tuple(config["std"]) * 3)[:3],
    )


def is_plain_vit(module: Any) -> bool:
    is_timms = type(module).__module__.startswith("timm.")
    if type(module) not in PLAIN_TYPES and (is_timms or not issubclass(type(module), PLAIN_TYPES)):
        return False
    for block in module.blocks:
        if not (type(block) is Block and type(block.attn) is Attention and type(block.mlp) is Mlp):
            return False
    block = module.blocks[0]
    absent = [getattr(module.patch_embed, "norm", None), block.attn.q_norm, block.attn.norm]
    return (
        all(isinstance(layer, nn.Identity) for layer in (*absent, block.mlp.norm))
        and type(module.patch_embed) is PatchEmbed
        and (module.global_pool in ("token", "avg") or _has_plain_pool(module))
        and not (module.pool_include_prefix and module.num_prefix_tokens)
        and module.pos_embed is not None
        and isinstance(_last_norm(module), nn.LayerNorm)
        and type(block.mlp.act).__name__ in ACTIVATIONS
        and len(set(module.patch_embed.patch_size)) == 1
    )


def _has_plain_pool(module: Any) -> bool:
    pool = module.attn_pool
    return (
        type(pool) is AttentionPoolLatent
        and (pool.latent_len, pool.pool) == (1, "token")
        and pool.pos_embed is None
        and isinstance(pool.q_norm, nn.Identity)
        and isinstance(module.fc_norm, nn.Identity)
        and type(pool.mlp.act) is type(module.blocks[0].mlp.act)
    )


def _last_norm(module: Any) -> Any:
    return module.fc_norm if isinstance(module.norm, nn.Identity) else module.norm


def copy_vit(module: Any, with_head: bool = True) -> ViT:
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
    if pool := module.attn_pool:
        keys, values = pool.kv.weight.chunk(2)
        bias = None if pool.kv.bias is None else pool.kv.bias.chunk(2)[1]
        query = pool.q(pool.latent).reshape(pool.num_heads, -1)
        tensors.attention_pool(
            query, keys, values, bias, proj=pool.proj, norm=pool.norm, mlp=pool.mlp
        )
    if module.num_classes and with_head:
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
        readout={"token": "tokens", "map": "attention"}.get(module.global_pool, averaged),
    )
