"""Models in Hugging Face's format: plain ViTs become ours, and other classifiers are wrapped."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError

from vitedge.models.importers.common import with_card
from vitedge.models.importers.levit import merge_transformers_heads
from vitedge.models.importers.processors import preprocessing_of
from vitedge.models.importers.state_files import read_weights
from vitedge.models.importers.transformers_vits import HEADS, copy_vit, is_plain
from vitedge.models.importers.weights import class_count
from vitedge.models.model import Model
from vitedge.models.structure import WrappedStructure
from vitedge.models.vit import ViT
from vitedge.models.wrapped import ATTENTION, Wrapped, transformers_classifiers
from vitedge.support.errors import InputError, first_line

# Of these, only the image tower is loaded.
TOWERS = {"CLIPModel": "CLIPVisionModel", "CLIPVisionModelWithProjection": "CLIPVisionModel"}
UNREADABLE = (OSError, RuntimeError, ValueError, EOFError, SafetensorError, pickle.UnpicklingError)
# Parts that a checkpoint may have or lack, and that no logit depends on.
UNUSED_TENSORS = (
    *("pooler.", "mask_token", "num_batches_tracked", "position_ids", "relative_position_index"),
    *("text_model.", "text_projection", "visual_projection", "logit_scale"),
)
NOT_SHAPE = ("id2label", "label2id", "architectures", "transformers_version", "dtype")


def load(name: str, config: dict[str, Any], licence: str | None, weights: Path | None) -> Model:
    named = (config.get("architectures") or [config.get("model_type", "model")])[0]
    architecture, is_backbone = TOWERS.get(named, named), named.endswith("Model")
    if not (as_ours := is_plain(architecture, config)):
        architecture = _classifier_for(name, named, str(config.get("model_type")), is_backbone)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    preprocessing, is_bgr = preprocessing_of(name)
    source = _load_source(name, getattr(transformers, architecture), weights, is_backbone).eval()
    if is_bgr:
        _take_rgb(source, name)
    if architecture == "LevitForImageClassificationWithTeacher":
        source = merge_transformers_heads(source)
    network: ViT | Wrapped = (copy_vit if as_ours else _wrap)(source, preprocessing.size, name)
    labels = [str(source.config.id2label[index]) for index in range(network.structure.classes)]
    return with_card(network, name, labels, preprocessing, licence)


def _classifier_for(name: str, architecture: str, model_type: str, is_backbone: bool) -> str:
    """A backbone is loaded as its classifier, with no classes."""
    classifiers = transformers_classifiers().get(model_type, ())
    if not classifiers or not (is_backbone or architecture in classifiers):
        raise InputError(
            f"{name} is a {architecture}, which vitedge cannot import. Give an image classifier, "
            "its backbone, or a CLIP model."
        )
    return classifiers[0] if is_backbone else architecture


def _take_rgb(source: Any, name: str) -> None:
    """MobileViT was trained on BGR. With its first weights reversed, it takes what others do."""
    first = next((each for each in source.modules() if isinstance(each, torch.nn.Conv2d)), None)
    if not first or first.weight.shape[1] != 3:
        raise InputError(
            f"The image processor of {name} flips the colour channels, and the model does not "
            "start with a convolution of all three. Save the processor that it was trained with."
        )
    first.weight.data = first.weight.data.flip(1)


def _wrap(source: Any, image_size: tuple[int, int], name: str) -> Wrapped:
    config = json.loads(source.config.to_json_string(use_diff=False))
    structure = WrappedStructure(
        library="transformers",
        architecture=type(source).__name__,
        classes=source.config.num_labels,
        image_size=image_size,
        arguments={k: v for k, v in config.items() if k not in NOT_SHAPE and k[0] != "_"},
    )
    network = Wrapped(structure, source)
    try:
        network.check_size(image_size)
    except InputError as error:
        raise InputError(
            f"{name} does not run on what its image processor gives: 3 channels at {image_size}. "
            "Save the processor that it was trained with."
        ) from error
    return network


def _load_source(name: str, kind: Any, weights: Path | None, is_backbone: bool) -> Any:
    tensors = read_weights(weights) if weights else {}
    counts = (class_count(tensors, head) for head in (*HEADS, "classifier.1"))
    classes = 0 if is_backbone else next(filter(None, counts), None)
    try:
        config = kind.config_class.from_pretrained(name)
        if classes not in (None, config.num_labels):
            config.id2label = {index: str(index) for index in range(classes or 0)}
        source, report = kind.from_pretrained(
            None if weights else name,
            config=config,
            state_dict=tensors or None,
            dtype=torch.float32,
            attn_implementation=ATTENTION,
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
