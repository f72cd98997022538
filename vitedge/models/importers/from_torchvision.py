"""Models from torchvision: its ViTs become ours, and the rest are wrapped."""

from contextlib import suppress
from typing import Any

import torch
import torchvision
from torchvision.models.vision_transformer import VisionTransformer

from vitedge.models.importers.common import ViTTensors, check_logits, with_card
from vitedge.models.importers.state_files import Weights, origin_of, read_weights
from vitedge.models.importers.weights import (
    WeightsUnavailableError,
    as_architecture,
    class_count,
    fill,
    size_from_positions,
)
from vitedge.models.model import Model
from vitedge.models.network import WrappedStructure
from vitedge.models.vit import ViT
from vitedge.models.wrapped import Wrapped
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.messages import InputError, first_line, suggestion

PREFIX = "torchvision:"
HEAD_NAMES = ["heads.head", "fc", "head", "classifier"]
HEAD_NAMES += [f"classifier.{index}" for index in range(6, 0, -1)]
INCEPTIONS = ("googlenet", "inception_v3")


def load(name: str, weights: Weights | None = None) -> Model:
    """`name` is torchvision:ARCHITECTURE, or torchvision:ARCHITECTURE.WEIGHTS."""
    architecture, _, tag = name.removeprefix(PREFIX).partition(".")
    known = torchvision.models.list_models(torchvision.models)
    if architecture not in known:
        raise InputError(
            f"torchvision has no classifier '{architecture}'.{suggestion(architecture, known)} "
            f"Name one such as {PREFIX}vit_b_16."
        )
    offered = torchvision.models.get_model_weights(architecture).__members__
    if (tag or "DEFAULT") not in offered:
        raise InputError(
            f"{architecture} has no weights '{tag}'. Use one of: {', '.join(offered)}."
        )
    published = offered[tag or "DEFAULT"]
    if weights is not None:
        module, classes = _with_weights(architecture, published, weights)
        return convert(module, name, published, classes)
    try:
        module = torchvision.models.get_model(architecture, weights=published, progress=False)
    except OSError as error:
        raise WeightsUnavailableError(
            f"The weights of {name} cannot be downloaded ({first_line(error)}). "
            "Check the connection, or give a file with --weights."
        ) from error
    return convert(module, name, published, len(published.meta["categories"]))


def _with_weights(architecture: str, published: Any, weights: Weights) -> tuple[Any, int]:
    tensors, origin, options = read_weights(weights), origin_of(weights), dict[str, Any]()
    if architecture in INCEPTIONS:
        options = _inception_arguments(any(key.lower().startswith("aux") for key in tensors))
    classes = len(published.meta["categories"])
    usual = torchvision.models.get_model(architecture, num_classes=classes, **options)
    wanted = usual.state_dict()
    head = next((name for name in HEAD_NAMES if f"{name}.weight" in wanted), "")
    tensors = as_architecture(tensors, usual, head, origin)
    counts = (class_count(tensors, head) for head in HEAD_NAMES)
    classes = next(filter(None, counts), classes)
    if isinstance(usual, VisionTransformer):
        positions = tensors.get("encoder.pos_embedding", wanted["encoder.pos_embedding"])
        trained = size_from_positions(positions.shape[1] - 1, usual.patch_size, None, origin)
        options["image_size"] = trained[0]
    module = torchvision.models.get_model(architecture, num_classes=classes, **options)
    fill(module, tensors, origin)
    return module, classes


def architecture_of(module: Any) -> str | None:
    """The one of torchvision's whose tensors have the same shapes, but for its first and last."""
    own = module.state_dict()
    for name in torchvision.models.list_models(torchvision.models):
        if torchvision.models.get_model_builder(name).__module__ == type(module).__module__:
            with torch.device("meta"), suppress(RuntimeError, NotImplementedError):
                wanted = list(torchvision.models.get_model(name).state_dict().items())[1:-2]
                is_whole = len(own) <= len(wanted) + 3
                if is_whole and all(key in own and own[key].shape == x.shape for key, x in wanted):
                    return f"{PREFIX}{name}"
    return None


def convert(module: Any, name: str, published: Any, classes: int) -> Model:
    transform = published.transforms()
    side, resize = transform.crop_size[0], transform.resize_size[0]
    preprocessing = Preprocessing(
        size=(side, side),
        resize=(resize, resize),
        mode="cover",
        interpolation=transform.interpolation.value,
        mean=tuple(transform.mean),
        std=tuple(transform.std),
    )
    network: ViT | Wrapped
    if isinstance(module, VisionTransformer):
        network = copy_vit(module)
        check_logits(network, module.eval(), name)
        preprocessing = preprocessing.at_size(*network.image_size)
    else:
        architecture = name.removeprefix(PREFIX).partition(".")[0]
        structure = WrappedStructure(
            library="torchvision",
            architecture=architecture,
            arguments=_inception_arguments(module.aux_logits) if architecture in INCEPTIONS else {},
            classes=classes,
            image_size=(side, side),
        )
        network = Wrapped(structure, module)
    return with_card(network, name, None, preprocessing, published.meta.get("license"))


def _inception_arguments(aux_logits: bool) -> dict[str, Any]:
    """The published weights expect an input transform that the bare architecture leaves out."""
    return {"transform_input": True, "aux_logits": aux_logits, "init_weights": False}


def copy_vit(module: Any, with_head: bool = True) -> ViT:
    tensors = ViTTensors()
    tensors.layer("embed", module.conv_proj)
    tensors.tokens([module.class_token], module.encoder.pos_embedding[0], module.seq_length - 1)
    for index, block in enumerate(module.encoder.layers):
        attention = block.self_attention
        tensors.packed_attention(index, attention.in_proj_weight, attention.in_proj_bias)
        tensors.block(index, proj=attention.out_proj, fc1=block.mlp[0], fc2=block.mlp[3])
        tensors.block(index, norm1=block.ln_1, norm2=block.ln_2)
    tensors.layer("norm", module.encoder.ln)
    if with_head:
        tensors.heads([module.heads.head])
    return tensors.build(
        module.encoder.layers[0].self_attention.head_dim,
        image_size=(module.image_size, module.image_size),
        patch_size=module.patch_size,
        norm_eps=module.encoder.ln.eps,
    )
