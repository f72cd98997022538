"""Copying Hugging Face's ViT, DeiT, DINOv2, CLIP and SigLIP image towers into our ViT."""

from typing import Any

import torch
from torch import Tensor

from vitedge.models.importers.common import ViTTensors, check_logits
from vitedge.models.vit import ViT, resize_positions
from vitedge.support.messages import InputError

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
# What the classifier of each reads. Without one, the class token is the output.
READOUTS = {
    "ViTModel": "tokens",
    "ViTForImageClassification": "tokens",
    "DeiTModel": "tokens",
    "DeiTForImageClassification": "tokens",
    "DeiTForImageClassificationWithTeacher": "tokens",
    "Dinov2Model": "tokens",
    "Dinov2ForImageClassification": "tokens_and_mean",
    "Dinov2WithRegistersModel": "tokens",
    "Dinov2WithRegistersForImageClassification": "tokens_and_mean",
    "CLIPVisionModel": "tokens",
    "CLIPVisionModelWithProjection": "tokens",
    "CLIPForImageClassification": "raw_mean",
    "SiglipVisionModel": "attention",
    "SiglipForImageClassification": "mean",
}
WITH_TEXT = "CLIP", "Siglip"
HEADS = "classifier", "cls_classifier", "distillation_classifier", "visual_projection"


def is_plain(architecture: str, config: dict[str, Any]) -> bool:
    own = config.get("vision_config") or config
    has_gelu = own.get("hidden_act", "gelu") in ACTIVATIONS and not own.get("use_swiglu_ffn")
    return architecture in READOUTS and has_gelu


def copy_vit(source: Any, image_size: tuple[int, int], name: str, is_meant: bool = False) -> ViT:
    """A size that `is_meant` may be another than that of its position table."""
    architecture, tensors = type(source).__name__, ViTTensors()
    is_clip, is_dino = architecture.startswith(WITH_TEXT), architecture.startswith("Dinov2")
    body = getattr(source, "vision_model", source) if is_clip else source.base_model
    config = body.config
    trained_size = as_pair(config.image_size)
    interpolates = is_meant and not (is_clip or is_dino) and trained_size != image_size
    if config.num_channels != 3 or (trained_size != image_size and not (is_dino or interpolates)):
        raise InputError(
            f"{name} takes {config.num_channels} channels at {trained_size}, but its image "
            f"processor gives 3 at {image_size}. Save the processor that it was trained with, "
            "or give --size."
        )
    patch = as_pair(config.patch_size)[0]
    old, new = ((size[0] // patch, size[1] // patch) for size in (trained_size, image_size))
    if is_clip:
        _copy_clip(body, tensors)
        if READOUTS[architecture] == "attention":
            _copy_pool(body.head, tensors)
    else:
        _copy_embeddings(body.embeddings, tensors, old, new)
        (_copy_dino_blocks if is_dino else _copy_vit_blocks)(body, tensors)
        tensors.layer("norm", body.layernorm)
    heads = [head for part in HEADS if hasattr(head := getattr(source, part, None), "weight")]
    if heads:
        tensors.heads(heads)
    network = tensors.build(
        config.hidden_size // config.num_attention_heads,
        image_size=image_size,
        patch_size=patch,
        norm_eps=config.layer_norm_eps,
        activation=ACTIVATIONS[config.hidden_act],
        readout=READOUTS[architecture],
    )
    options = {"interpolate_pos_encoding": True} if interpolates else {}
    check_logits(network, lambda pixels: main_output(source(pixels, **options), architecture), name)
    return network


def main_output(found: Any, architecture: str) -> Tensor:
    """The logits, or else the embedding, among what a model of transformers gives."""
    is_pooled = architecture.startswith(WITH_TEXT) or architecture not in READOUTS
    for key in ("logits", "image_embeds", *["pooler_output"] * is_pooled):
        if found.get(key) is not None:
            return torch.as_tensor(found[key])
    return torch.as_tensor(found["last_hidden_state"][:, 0])


def as_pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _copy_embeddings(
    embeddings: Any, tensors: ViTTensors, old: tuple[int, int], new: tuple[int, int]
) -> None:
    names = "cls_token", "distillation_token", "register_tokens"
    prefix = [getattr(embeddings, name) for name in names if hasattr(embeddings, name)]
    stored, patches = embeddings.position_embeddings[0], old[0] * old[1]
    # Only the models with registers smooth their positions as they resize them.
    positions = resize_positions(stored[-patches:], old, new, hasattr(embeddings, names[2]))
    tensors.layer("embed", embeddings.patch_embeddings.projection)
    tensors.tokens(prefix, torch.cat([stored[:-patches], positions]), len(positions))


def _copy_vit_blocks(body: Any, tensors: ViTTensors) -> None:
    for index, block in enumerate(body.layers):
        tensors.block(index, norm1=block.layernorm_before, norm2=block.layernorm_after)
        tensors.block(index, proj=block.attention.o_proj, **_linears(block.attention, block.mlp))


def _copy_dino_blocks(body: Any, tensors: ViTTensors) -> None:
    for index, block in enumerate(body.encoder.layer):
        attention, gains = block.attention, (block.layer_scale1.lambda1, block.layer_scale2.lambda1)
        tensors.block(index, norm1=block.norm1, norm2=block.norm2)
        tensors.block(index, gains, proj=attention.o_proj, **_linears(attention, block.mlp))


def _copy_clip(body: Any, tensors: ViTTensors) -> None:
    embeddings = body.embeddings
    positions = embeddings.position_embedding.weight
    tensors.layer("embed", embeddings.patch_embedding)
    if hasattr(embeddings, "class_embedding"):
        tensors.tokens([embeddings.class_embedding[None, None]], positions, len(positions) - 1)
        tensors.layer("embed_norm", body.pre_layrnorm)
    else:
        tensors.tokens([], positions, len(positions))
    for index, block in enumerate(body.encoder.layers):
        tensors.block(index, norm1=block.layer_norm1, norm2=block.layer_norm2)
        tensors.block(index, proj=block.self_attn.out_proj, **_linears(block.self_attn, block.mlp))
    tensors.layer("norm", body.post_layernorm)


def _copy_pool(head: Any, tensors: ViTTensors) -> None:
    attention = head.attention
    queries, keys, values = attention.in_proj_weight.chunk(3)
    query_bias, _, value_bias = attention.in_proj_bias.chunk(3)
    query = (queries @ head.probe.flatten() + query_bias).reshape(attention.num_heads, -1)
    layers = {"proj": attention.out_proj, "norm": head.layernorm, "mlp": head.mlp}
    tensors.attention_pool(query, keys, values, value_bias, **layers)


def _linears(attention: Any, mlp: Any) -> dict[str, Any]:
    """Those that have the same names in every architecture."""
    projections = {"query": attention.q_proj, "key": attention.k_proj, "value": attention.v_proj}
    return projections | {"fc1": mlp.fc1, "fc2": mlp.fc2}
