"""Models in Hugging Face's format: plain ViTs become ours, and other classifiers are wrapped."""

import copy
import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from PIL import Image
from safetensors import SafetensorError

from vitedge.models.card import as_backbone, new_card, read_problem_type
from vitedge.models.framing import Framing, usual_preprocessing
from vitedge.models.importers.common import (
    LUMA,
    first_convolution,
    fold_colours,
    merge_transformers_heads,
    with_card,
)
from vitedge.models.importers.state_files import State, Weights, origin_of, read_weights
from vitedge.models.importers.transformers_vits import HEADS, WITH_TEXT, as_pair, copy_vit, is_plain
from vitedge.models.importers.weights import (
    adapter_classes,
    class_count,
    merged,
    read_config,
    refuse_adapter_tensors,
    size_from_positions,
    with_plain_head,
    without_adapter,
)
from vitedge.models.model import Model, weights_sha256
from vitedge.models.network import WrappedStructure
from vitedge.models.vit import ViT
from vitedge.models.wrapped import ATTENTION, Wrapped, transformers_classifiers
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.messages import InputError, first_line

# All that is loaded of an image-and-text model.
TOWER = "CLIPVisionModelWithProjection"
TOWERS = {"CLIPModel": TOWER, "SiglipModel": "SiglipVisionModel"}
UNREADABLE = (OSError, RuntimeError, ValueError, EOFError, SafetensorError, pickle.UnpicklingError)
# Parts that a checkpoint may have or lack, and that no logit depends on.
UNUSED_TENSORS = (
    *("pooler.", "mask_token", "num_batches_tracked", "position_ids", "relative_position_index"),
    *("text_model.", "text_projection", "logit_scale", "logit_bias"),
)
PREFIX_POSITIONS = {"vit": 1, "deit": 2, "dinov2": 1, "dinov2_with_registers": 1}
NOT_SHAPE = ("id2label", "label2id", "architectures", "transformers_version", "dtype")
# From this side up, a processor with a `crop_pct` squashes the image and crops nothing.
UNCROPPED_FROM = 384
# LeViT's processor enlarges its `shortest_edge` by this, and no setting says so.
LEVIT_MARGIN = 256 / 224
# Of 255, on average. Its backends differ from each other by less.
MAX_LEVELS_APART = 2


class Prepared(NamedTuple):
    """What an image processor says. It `is_own` if it was saved with these weights."""

    preprocessing: Preprocessing
    is_bgr: bool = False
    is_own: bool = False
    reduces_labels: bool = False


def load(
    name: str,
    config: dict[str, Any],
    licence: str | None,
    weights: Weights | None,
    framing: Framing,
    adapter: Path | None = None,
) -> Model:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    named = (config.get("architectures") or [config.get("model_type", "model")])[0]
    tensors = {} if weights is None else read_weights(weights)
    classes = _class_count(tensors, adapter)
    is_backbone = named.endswith("Model") or named == TOWER
    architecture = TOWERS.get(named, named)
    if not is_plain(architecture, config) or (is_backbone and classes):
        architecture = _classifier_for(name, named, str(config.get("model_type")), is_backbone)
    preprocessing, is_bgr, is_own, _ = _preprocessing(name, config, framing, adapter)
    origin = name if weights is None else origin_of(weights)
    with without_adapter(name) as base:
        loader = _Loader(
            base, origin, getattr(transformers, architecture), bool(adapter and classes)
        )
        settings = loader.config(classes or (0 if is_backbone else None), config)
        if adapter and classes:
            _take_adapters_classes(settings, adapter, name)
        if size := _size_of(tensors, settings, framing.size, origin):
            settings.image_size, preprocessing = size, preprocessing.at_size(*size)
        source = loader.source(settings, tensors)
    source = merged(source, adapter) if adapter else source
    if is_bgr:
        _take_rgb(source, name)
    if framing.size and not architecture.startswith(WITH_TEXT):
        preprocessing = preprocessing.at_size(*framing.size)
    model = convert(source, name, preprocessing, licence, bool(framing.size))
    if framing.size:
        model.network.check_size(framing.size)
    model.card.framing_is_assumed = not is_own
    return model


def load_segmenter(
    name: str, config: dict[str, Any], weights: Weights | None, framing: Framing
) -> tuple[Any, Prepared]:
    """The library's own module, and how its images are prepared."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    prepared = _preprocessing(name, config, framing, None)
    origin = name if weights is None else origin_of(weights)
    loader = _Loader(name, origin, getattr(transformers, config["architectures"][0]), False)
    source = loader.source(loader.config(None, config), read_weights(weights) if weights else {})
    if prepared.is_bgr:
        _take_rgb(source, name)
    return source, prepared


def convert(
    source: Any, name: str, preprocessing: Preprocessing, licence: str | None, size_is_meant: bool
) -> Model:
    if (first := first_convolution(source)) and first.in_channels == 1:
        fold_colours(source, LUMA)
    if type(source).__name__ == "LevitForImageClassificationWithTeacher":
        source = merge_transformers_heads(source)
    config, architecture, size = source.config, type(source).__name__, preprocessing.size
    network: ViT | Wrapped
    if is_plain(architecture, config.to_dict()):
        network = copy_vit(source.eval(), size, name, size_is_meant)
    else:
        network = _wrap(source.eval(), size, name)
    model = with_card(network, name, None, preprocessing, licence)
    take_classes(model, config)
    if architecture == TOWER:
        as_backbone(model.card)
        # As recipes recorded it before the projection was kept.
        model.card.source.sha256 = weights_sha256(network, without="head.")
    return model


def rebuilt(live: Any, preprocessing: Preprocessing) -> Model:
    """A user's own model, as its config and its weights would load."""
    loader = _Loader("", "", type(live), gets_head=False)
    source = loader.source(copy.deepcopy(live.config), dict(copy.deepcopy(live.state_dict())))
    return convert(source, "", preprocessing, None, size_is_meant=True)


def take_classes(model: Model, config: Any) -> None:
    """What its config says of its outputs."""
    names = [str(config.id2label.get(at, at)) for at in range(model.network.structure.classes)]
    model.card = new_card(len(names), names, model.card.preprocessing, model.card.source)
    read_problem_type(model.card, getattr(config, "problem_type", None))


def _class_count(tensors: State, adapter: Path | None) -> int | None:
    heads = *HEADS[:3], "classifier.1"
    counts = (adapter_classes(adapter, x) if adapter else class_count(tensors, x) for x in heads)
    return next(filter(None, counts), None)


def _take_adapters_classes(config: Any, adapter: Path, base: str) -> None:
    """A head that was trained anew has the names in the adapter's own folder, or none."""
    if Path(base) == adapter:
        return
    own = read_config(adapter / "config.json") if (adapter / "config.json").is_file() else {}
    names, count = own.get("id2label") or {}, config.num_labels
    names = names if len(names) == count else {}
    config.id2label = {at: names.get(str(at), str(at)) for at in range(count)}
    config.problem_type = own.get("problem_type")


def _preprocessing(
    name: str, config: dict[str, Any], framing: Framing, adapter: Path | None
) -> Prepared:
    """A Trainer's checkpoint may have its processor in the folder above, which is the run's."""
    own = [str(adapter or name)]
    if (folder := Path(own[0]).absolute()).name.startswith("checkpoint-") and folder.is_dir():
        own.append(str(folder.parent))
    if found := find_processor(*own, name):
        reduces_labels = bool(getattr(found[1], "do_reduce_labels", False))
        return Prepared(*preprocessing_of(*found), found[0] in own, reduces_labels)
    size = framing.size or (config.get("vision_config") or config).get("image_size")
    if framing.mean is None or framing.std is None or not size:
        raise InputError(
            f"{name} has no usable preprocessor_config.json, and a guess would cost accuracy in "
            "silence. Save its image processor beside it with `processor.save_pretrained`, or say "
            f"how it was trained with {'' if size else '--size, '}--mean, --std and --resize."
        )
    return Prepared(usual_preprocessing(as_pair(size)))


def _size_of(
    tensors: State, config: Any, size: tuple[int, int] | None, origin: str
) -> tuple[int, int] | None:
    """That of a position table which is not the config's."""
    tables = [tensors[key] for key in tensors if key.endswith("embeddings.position_embeddings")]
    if len(tables) != 1 or config.model_type not in PREFIX_POSITIONS:
        return None
    patch, (height, width) = as_pair(config.patch_size)[0], as_pair(config.image_size)
    patches = tables[0].shape[1] - PREFIX_POSITIONS[config.model_type]
    if patches == (height // patch) * (width // patch):
        return None
    return size_from_positions(patches, patch, size, origin)


def _classifier_for(name: str, architecture: str, model_type: str, is_backbone: bool) -> str:
    """A backbone is loaded as its classifier, with no classes."""
    classifiers = transformers_classifiers().get(model_type, ())
    if not classifiers or not (is_backbone or architecture in classifiers):
        raise InputError(
            f"{name} is a {architecture}, which vitedge cannot import. Give an image classifier, "
            "its backbone, a model for semantic segmentation, or a CLIP or SigLIP model."
        )
    return classifiers[0] if is_backbone else architecture


def _take_rgb(source: Any, name: str) -> None:
    """MobileViT was trained on BGR. With its first weights reversed, it takes what others do."""
    first = first_convolution(source)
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


@dataclass(frozen=True)
class _Loader:
    """`origin` is for messages. If it `gets_head`, an adapter brings the classifier."""

    name: str
    origin: str
    kind: Any
    gets_head: bool

    def config(self, classes: int | None, stored: dict[str, Any]) -> Any:
        with self._errors():
            config = self.kind.config_class.from_pretrained(self.name)
        if classes not in (None, config.num_labels):
            _set_classes(config, classes or 0)
        if self.kind.__name__ == TOWER:
            config.projection_dim = stored.get("projection_dim", config.projection_dim)
        return config

    def source(self, config: Any, tensors: State) -> Any:
        refuse_adapter_tensors(tensors, self.origin)
        with self._errors():
            source, report = self.kind.from_pretrained(
                None if tensors else self.name,
                config=config,
                state_dict=dict(tensors) or None,
                dtype=torch.float32,
                attn_implementation=ATTENTION,
                output_loading_info=True,
                ignore_mismatched_sizes=self.gets_head,
            )
        # transformers makes up missing tensors and drops surplus ones, and only logs it.
        report["missing_keys"] = {
            *report["missing_keys"],
            *(x[0] for x in report["mismatched_keys"]),
        }
        unused = (*UNUSED_TENSORS, *["classifier."] * self.gets_head)
        missing, surplus = (
            sorted(key for key in report[keys] if not any(part in key for part in unused))
            for keys in ("missing_keys", "unexpected_keys")
        )
        if surplus and missing and all(key.startswith("classifier.") for key in missing):
            head = missing[-1].removesuffix(".weight")
            tensors = tensors or read_weights(Path(self.name, "model.safetensors"))
            inputs = source.get_submodule(head).in_features
            tensors = with_plain_head(tensors, surplus, head, inputs, self.origin)
            if classes := class_count(tensors, head):
                _set_classes(config, classes)
                return self.source(config, tensors)
        if surplus and not missing:
            raise InputError(
                f"{self.origin} holds the tensor '{surplus[0]}', which has no place in this "
                "architecture. Use the config.json that the weights were trained with."
            )
        if missing:
            raise InputError(
                f"{self.origin} lacks the tensor '{missing[0]}'. Save the whole model."
            )
        return source.eval()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except StrictDataclassError as error:
            raise InputError(
                f"The config.json of {self.name} is not valid ({first_line(error)}). Mend it."
            ) from error
        except UNREADABLE as error:
            raise InputError(
                f"The weights of {self.origin} cannot be loaded ({first_line(error)}). "
                "Check the files, or the connection."
            ) from error


def _set_classes(config: Any, classes: int) -> None:
    if classes != config.num_labels:
        config.id2label = {index: str(index) for index in range(classes)}
        config.problem_type = None


def find_processor(*places: str) -> tuple[str, Any] | None:
    """The first of these folders or hub ids that has one, and that."""
    for place in places:
        with suppress(OSError, ValueError):
            return place, transformers.AutoImageProcessor.from_pretrained(
                place, trust_remote_code=False
            )
    return None


def preprocessing_of(name: str, processor: Any) -> tuple[Preprocessing, bool]:
    """Ours always gives RGB. The flag says that the processor gives the same pixels as BGR."""
    try:
        settings = processor.to_dict()
        ours, is_bgr = _from_settings(settings), bool(settings.get("do_flip_channel_order"))
        _check(ours, processor, is_bgr, np.shape(settings.get("image_mean")) == (1,))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"vitedge cannot follow the {type(processor).__name__} of {name} "
            f"({first_line(error)}). Save one that only resizes, crops and normalises."
        ) from error
    return ours, is_bgr


def _from_settings(settings: dict[str, Any]) -> Preprocessing:
    side = settings["size"].get("shortest_edge")
    size = resize = (side, side) if side else _sides(settings["size"])
    mode = "cover" if side else "squash"
    if side and (share := settings.get("crop_pct")):
        mode = "cover" if side < UNCROPPED_FROM else "squash"
        resize = (int(side / share),) * 2 if mode == "cover" else size
    if side and settings.get("image_processor_type", "").startswith("Levit"):
        resize = (int(LEVIT_MARGIN * side),) * 2
    if settings.get("do_center_crop"):
        size = _sides(settings["crop_size"])
    mean, std = np.zeros(3), np.ones(3)
    if settings.get("do_normalize"):
        mean, std = mean + settings["image_mean"], std * settings["image_std"]
    if settings.get("include_top"):
        std = std * settings["image_std"]
    # Our pixels are always scaled to 0..1, so another scale moves into the mean and deviation.
    scale = 255.0
    if settings.get("do_rescale"):
        scale = round(255 * settings["rescale_factor"], 9)
        mean = mean + bool(settings.get("rescale_offset"))
    return Preprocessing(
        size=size,
        resize=resize,
        mode=mode,
        interpolation=Image.Resampling(int(settings["resample"])).name.lower(),
        mean=tuple((mean / scale).tolist()),
        std=tuple((std / scale).tolist()),
        floor_crop=True,
    )


def _sides(size: dict[str, int]) -> tuple[int, int]:
    return size["height"], size["width"]


def _check(ours: Preprocessing, processor: Any, is_bgr: bool, is_grey: bool) -> None:
    blotches = np.random.default_rng(0).integers(256, size=(3, 3, 3), dtype=np.uint8)
    side = max(ours.resize)
    picture = Image.fromarray(blotches).resize((2 * side, side), Image.Resampling.BICUBIC)
    picture = picture.convert("L") if is_grey else picture
    found, expected = ours.apply(picture), np.asarray(processor(picture)["pixel_values"][0])
    expected = expected.repeat(3, axis=0) if len(expected) == 1 else expected
    expected = expected[::-1] if is_bgr else expected
    levels = 255 * np.array(ours.std)[:, None, None]
    if found.shape != expected.shape or abs((found - expected) * levels).mean() > MAX_LEVELS_APART:
        raise ValueError("it gives other pixels than its settings say")
