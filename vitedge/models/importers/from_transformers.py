"""ViT, DeiT and DINOv2 models in Hugging Face's format."""

import pickle
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from vitedge.errors import InputError, first_line
from vitedge.models.importers.common import ViTTensors, check_logits, with_card
from vitedge.models.model import Model
from vitedge.models.state_files import read_weights
from vitedge.models.vit import ViT, resize_positions
from vitedge.models.weights import class_count
from vitedge.runtime.preprocessing import Preprocessing

CLASSIFIERS = (
    "ViTForImageClassification",
    "DeiTForImageClassification",
    "DeiTForImageClassificationWithTeacher",
)
BACKBONES = ("ViTModel", "DeiTModel", "Dinov2Model")
ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
UNREADABLE = (OSError, RuntimeError, ValueError, EOFError, SafetensorError, pickle.UnpicklingError)
# Parts that a checkpoint may have or lack, and that no logit depends on.
UNUSED_TENSORS = ("pooler.", "mask_token")


def load(name: str, config: dict[str, Any], licence: str | None, weights: Path | None) -> Model:
    architecture = (config.get("architectures") or [config.get("model_type", "model")])[0]
    is_plain = config.get("hidden_act", "gelu") in ACTIVATIONS and not config.get("use_swiglu_ffn")
    if architecture not in CLASSIFIERS + BACKBONES or not is_plain:
        raise InputError(
            f"{name} is a {architecture} that vitedge cannot import. In Hugging Face's format it "
            f"takes {', '.join(CLASSIFIERS + BACKBONES)}, with a GELU MLP. Look for a timm version."
        )
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    preprocessing = _preprocessing(name)
    source = _load_source(name, getattr(transformers, architecture), weights).eval()
    network = _copy_vit(source, preprocessing.size, name)

    def source_output(pixels: Tensor) -> Any:
        output = source(pixels)
        return output.logits if architecture in CLASSIFIERS else output.last_hidden_state[:, 0]

    check_logits(network, source_output, name)
    labels = [str(source.config.id2label[index]) for index in range(network.structure.classes)]
    return with_card(network, name, labels, preprocessing, licence)


def _load_source(name: str, kind: Any, weights: Path | None) -> Any:
    tensors = read_weights(weights) if weights else {}
    classes = class_count(tensors, "classifier") or class_count(tensors, "cls_classifier")
    try:
        config = kind.config_class.from_pretrained(name)
        if classes not in (None, config.num_labels):
            config.id2label = {index: str(index) for index in range(classes or 0)}
        source, report = kind.from_pretrained(
            None if weights else name,
            config=config,
            state_dict=tensors or None,
            dtype=torch.float32,
            output_loading_info=True,
        )
    except StrictDataclassError as error:
        raise InputError(
            f"The config.json of {name} is not valid ({first_line(error)}). Mend it."
        ) from error
    except UNREADABLE as error:
        raise InputError(
            f"The weights of {weights or name} cannot be loaded ({first_line(error)}). "
            "Check the files, or the connection."
        ) from error
    # transformers makes up missing tensors and drops surplus ones, and only logs it.
    missing, surplus = (
        sorted(key for key in report[keys] if not any(part in key for part in UNUSED_TENSORS))
        for keys in ("missing_keys", "unexpected_keys")
    )
    if surplus and not missing:
        raise InputError(
            f"{weights or name} holds the tensor '{surplus[0]}', which has no place in this "
            "architecture. Use the config.json that the weights were trained with."
        )
    if missing:
        raise InputError(
            f"{weights or name} lacks the tensor '{missing[0]}'. Save the whole model."
        )
    return source


def _preprocessing(name: str) -> Preprocessing:
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            name, trust_remote_code=False
        ).to_dict()
    except (OSError, ValueError) as error:
        raise InputError(
            f"{name} has no usable preprocessor_config.json, and a guess would cost accuracy in "
            "silence. Save its image processor beside it with `processor.save_pretrained`."
        ) from error
    size = processor["size"]
    short_side = size.get("shortest_edge")
    resize = (short_side, short_side) if short_side else (size["height"], size["width"])
    crop = processor["crop_size"] if processor.get("do_center_crop") else None
    normalised = processor.get("do_normalize", True)
    mean, std = (processor["image_mean"], processor["image_std"]) if normalised else (0.0, 1.0)
    # Our pixels are always scaled to 0..1, so another scale moves into the mean and deviation.
    scale = round(255 * processor["rescale_factor"], 9) if processor.get("do_rescale") else 255
    return Preprocessing(
        size=(crop["height"], crop["width"]) if crop else resize,
        resize=resize,
        mode="cover" if short_side else "squash",
        interpolation=Image.Resampling(int(processor["resample"])).name.lower(),
        mean=_by_channel(mean, scale),
        std=_by_channel(std, scale),
        floor_crop=True,
    )


def _by_channel(levels: Any, scale: float) -> tuple[float, ...]:
    return tuple((torch.tensor(levels, dtype=torch.float64).expand(3) / scale).tolist())


def _copy_vit(source: Any, image_size: tuple[int, int], name: str) -> ViT:
    config, body = source.config, source.base_model
    is_dino = config.model_type == "dinov2"
    embeddings = body.embeddings
    trained_size = tuple(embeddings.patch_embeddings.image_size)
    if config.num_channels != 3 or (trained_size != image_size and not is_dino):
        raise InputError(
            f"{name} takes {config.num_channels} channels at {trained_size}, but its image "
            f"processor gives 3 at {image_size}. Save the processor that it was trained with."
        )
    patch = embeddings.patch_embeddings.projection.kernel_size[0]
    prefix = [getattr(embeddings, token, None) for token in ("cls_token", "distillation_token")]
    prefix = [token for token in prefix if token is not None]
    stored = embeddings.position_embeddings[0]
    old, new = ((size[0] // patch, size[1] // patch) for size in (trained_size, image_size))
    positions = resize_positions(stored[len(prefix) :], old, new, antialias=False)

    tensors = ViTTensors()
    tensors.layer("embed", embeddings.patch_embeddings.projection)
    tensors.tokens(prefix, torch.cat([stored[: len(prefix)], positions]), len(positions))  # type: ignore[arg-type]
    for index, block in enumerate(body.encoder.layer if is_dino else body.layers):
        ours = f"layers.{index}"
        gains = (
            (block.layer_scale1.lambda1, block.layer_scale2.lambda1) if is_dino else (None, None)
        )
        tensors.layer(f"{ours}.norm1", block.norm1 if is_dino else block.layernorm_before)
        tensors.layer(f"{ours}.query", block.attention.q_proj)
        tensors.layer(f"{ours}.key", block.attention.k_proj)
        tensors.layer(f"{ours}.value", block.attention.v_proj)
        tensors.layer(f"{ours}.proj", block.attention.o_proj, gains[0])
        tensors.layer(f"{ours}.norm2", block.norm2 if is_dino else block.layernorm_after)
        tensors.layer(f"{ours}.fc1", block.mlp.fc1)
        tensors.layer(f"{ours}.fc2", block.mlp.fc2, gains[1])
    tensors.layer("norm", body.layernorm)
    head_names = ("classifier", "cls_classifier", "distillation_classifier")
    if heads := [getattr(source, head) for head in head_names if hasattr(source, head)]:
        tensors.heads(heads)
    return tensors.build(
        config.hidden_size // config.num_attention_heads,
        image_size=image_size,
        patch_size=patch,
        norm_eps=config.layer_norm_eps,
        activation=ACTIVATIONS[config.hidden_act],
    )
