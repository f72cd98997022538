"""A classifier from class names alone: CLIP's zero-shot head (Radford et al., 2021).

The names' text embeddings become a linear head on the image tower, so no text model is kept.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from transformers.utils.hub import cached_file

from vitedge.models.importers.from_transformers import TOWERS, UNREADABLE
from vitedge.models.model import Model
from vitedge.models.network import NeckLayer, linear_from
from vitedge.models.vit import NeckModule, ViT
from vitedge.support.messages import InputError, first_line, log, track
from vitedge.tasks.task import CLASSES

STEP = "class_names"
# A class's embedding is the mean over these.
PROMPTS = "a photo of a {}.", "this is a picture of a {}."
MAX_CLASSES, PROMPTS_AT_ONCE = 5000, 32


def reads_text(model: Model) -> bool:
    """Whether it is the image tower of a CLIP or SigLIP model, as that was loaded."""
    if model.card.labels or model.card.steps or not isinstance(model.network, ViT):
        return False
    with suppress(*UNREADABLE):
        config = cached_file(model.card.source.name, "config.json")
        with open(config or "", encoding="utf-8") as file:
            return not TOWERS.keys().isdisjoint(json.load(file).get("architectures") or ())
    return False


def has_named_classes(model: Model) -> bool:
    return any(STEP in step for step in model.card.steps)


def name_classes(model: Model, names: Sequence[str]) -> None:
    """Give a model that `reads_text` those classes."""
    card, network = model.card, model.vit
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(f"That is {len(names)} class names. Give from 2 to {MAX_CLASSES:,}.")
    log.info("%s gets a head from the names of the %d classes.", card.source.name, len(names))
    weight, neck = _scaled_embeddings(card.source.name, names), torch.nn.Sequential()
    if projection := network.head:  # CLIP's
        width, inputs = projection.weight.shape
        neck.append(NeckModule(NeckLayer(kind="linear", width=width), inputs))
        neck[0].load_state_dict(projection.state_dict())
    width = weight.shape[1]
    neck.append(NeckModule(NeckLayer(kind="unit", width=width), width))
    network.neck = neck.requires_grad_(False)
    network.head = linear_from(weight, torch.zeros(len(names)))
    card.labels, card.output_kind, card.output_is_assumed = list(names), CLASSES, False
    card.was_trained_elsewhere = False
    card.steps.append({STEP: {"prompts": list(PROMPTS)}})


@torch.no_grad()
def _scaled_embeddings(name: str, names: Sequence[str]) -> Tensor:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        whole = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, dtype=torch.float32
        )
    except (*UNREADABLE, ImportError, TypeError) as error:
        raise InputError(
            f"The text side of {name} cannot be loaded ({first_line(error)}). Save its tokenizer "
            "beside it, or give --data a train/ folder to fit a head on."
        ) from error
    texts = [prompt.format(each.replace("_", " ")) for each in names for prompt in PROMPTS]
    # SigLIP reads its last token, and was trained with every text padded to the full length.
    length, rows = whole.config.text_config.max_position_embeddings, []
    for start in track(range(0, len(texts), PROMPTS_AT_ONCE), "Reading class names", "batches"):
        some = texts[start : start + PROMPTS_AT_ONCE]
        ids = tokenizer(some, padding="max_length", truncation=True, max_length=length).input_ids
        rows.append(whole.get_text_features(torch.tensor(ids)).pooler_output)
    means = functional.normalize(torch.cat(rows)).unflatten(0, (len(names), -1)).mean(1)
    scaled: Tensor = functional.normalize(means) * whole.logit_scale.exp()
    # An offset that all classes share would only waste the range of INT8.
    return scaled - scaled.mean(0)
