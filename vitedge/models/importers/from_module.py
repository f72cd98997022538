"""A user's `nn.Module`. It becomes our ViT, or its library's architecture, or else its own graph.

Only a copy is ever run or changed. Whatever is made of it must give the module's own outputs.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import timm
import torch
from torch import Tensor, nn

from vitedge.models.card import Card, as_backbone, as_segmenter, read_activation, read_as
from vitedge.models.framing import usual_preprocessing
from vitedge.models.graphs.feature_maps import channels_last
from vitedge.models.graphs.files import drop_last_activation
from vitedge.models.graphs.module import GraphModule, split_head
from vitedge.models.importers import from_timm, from_torchvision, from_transformers
from vitedge.models.importers.common import LUMA, with_card
from vitedge.models.importers.from_transformers import find_processor, preprocessing_of
from vitedge.models.importers.own_heads import (
    LAST_ACTIVATIONS,
    Recording,
    UnknownPartError,
    as_our_vit,
    is_close,
    is_known_vit,
    is_map,
    is_rows,
    record,
)
from vitedge.models.importers.state_files import Weights, origin_of, read_weights
from vitedge.models.importers.transformers_vits import as_pair, main_output
from vitedge.models.importers.weights import fill, with_prefix_of
from vitedge.models.model import Model, weights_sha256
from vitedge.models.vit import ViT
from vitedge.models.wrapped import Wrapped, fused, trace
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.messages import InputError, VitedgeError, first_line, log, silenced
from vitedge.tasks.task import EMBEDDING

TRIAL_IMAGES = 3
# Half precision can still hold it.
LEAST_CHANCE = 1e-6
CLASSIFIER_ENDINGS = "ImageClassification", "WithTeacher"
TRANSFORMERS_OUTPUTS = {"logits", "last_hidden_state", "image_embeds"}
# What a library raises when a module is not quite the architecture that it looks like.
MISFITS = VitedgeError, AttributeError, KeyError, RuntimeError, TypeError, ValueError


def load(
    given: nn.Module, weights: Weights | None, size: tuple[int, int] | None, is_grey: bool = False
) -> Model:
    """It is taken at its own size if it cannot run at that `size`."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        module = plain_copy(given, weights)
        if isinstance(card := getattr(module, "card", None), Card):  # it came from `load_model`
            card.was_trained_elsewhere |= weights_sha256(module.network) != module.loaded_sha256
            return Model(module.network, card)
        name, known = _name_of(module), _known_part(module)
        sizes = [each for each in dict.fromkeys([size, _own_size(known or module)]) if each]
        whole, recording = _recorded(module, sizes, is_grey, name)
        model = _best_form(whole, known, recording, name)
    _read_outputs(model, module, known, recording)
    model.card.framing_is_assumed = True
    return model


def plain_copy(given: nn.Module, weights: Weights | None) -> Any:
    """In evaluation mode, on the CPU, and with those `weights`."""
    module = _private_copy(given)
    if weights is not None:
        wanted = module.state_dict()
        fill(
            module, with_prefix_of(read_weights(weights, wanted.keys()), wanted), origin_of(weights)
        )
    return _made_plain(module)


def _read_outputs(model: Model, module: nn.Module, known: Any, recording: Recording) -> None:
    """By its library's config, and then by the last thing that it does."""
    width, config = model.network.structure.classes, getattr(known, "config", None)
    *_, last_layer = module.modules()
    is_headless = isinstance(last_layer, nn.Identity) and not model.network.classifier()
    if width and len(getattr(config, "id2label", None) or ()) == width:
        from_transformers.take_classes(model, config)
    elif _library(known) == "timm" and known.num_classes == width:
        from_timm.take_classes(model, known)
    if is_map(recording.outputs):
        as_segmenter(model.card, recording.activation)
        return
    if recording.last and recording.last.name == "normalize":
        read_as(model.card, EMBEDDING)
    elif is_headless or type(module).__name__ in (
        *from_transformers.TOWERS,
        *from_transformers.TOWERS.values(),
    ):
        as_backbone(model.card)
    read_activation(model.card, recording.activation)


class OnPixels(nn.Module):
    """The module as one from RGB pixels to a row of values for each image, or to a map of them.

    Where it gives chances, `undone` is the activation that would make those again of this row. A
    map that `is_lone` becomes two, whose softmax is its sigmoid.
    """

    def __init__(self, module: nn.Module, takes_grey: bool, undone: str | None = None) -> None:
        super().__init__()
        self.module, self.takes_grey, self.undone = module, takes_grey, undone
        self.is_lone = False

    def forward(self, pixels: Tensor) -> Tensor:
        module: Any = self.module
        if self.takes_grey:
            pixels = nn.functional.conv2d(pixels, LUMA[:, :, None, None])
        has_towers = _library(module) == "transformers" and hasattr(module, "get_image_features")
        outputs = _main_output(
            (module.get_image_features if has_towers else module)(pixels), module
        )
        is_flat = outputs.ndim == 2 or is_map(outputs)
        logits = outputs = outputs if is_flat else outputs.unsqueeze(-1).flatten(1)
        if self.undone:
            logits = (outputs + LEAST_CHANCE).log()
        if self.undone == "sigmoid":
            logits = logits - (1 - outputs + LEAST_CHANCE).log()
        return torch.cat([-logits / 2, logits / 2], dim=1) if self.is_lone else logits


def _main_output(found: Any, module: nn.Module) -> Tensor:
    name = type(module).__name__
    if isinstance(found, Mapping) and found.keys() & TRANSFORMERS_OUTPUTS:
        return main_output(found, name)
    if isinstance(found, Mapping):  # torchvision's segmenters also give `aux`
        found = found.get("out", list(found.values()))
    tensors = [
        x for x in (found if isinstance(found, tuple | list) else [found]) if torch.is_tensor(x)
    ]
    if len(rows := [*filter(is_rows, tensors)] or [*filter(is_map, tensors)]) > 1:
        raise InputError(
            f"{name} gives {len(rows)} outputs, and nothing says which one to deploy. Wrap it in a "
            "module that gives only that."
        )
    if not rows:
        raise InputError(
            f"{name} gives neither a row of values nor a map for an image. If it is for detection, "
            "vitedge does not support that. Give a module that ends in logits, or in an embedding."
        )
    return rows[0]


def _private_copy(given: Any) -> Any:
    given = _unwrapped(given)
    try:
        # Such as a pruned layer's masked weight. Only the leaves of autograd can be copied.
        held = (each for part in given.modules() for each in vars(part).values())
        derived = {id(x): x.detach().clone() for x in held if torch.is_tensor(x) and not x.is_leaf}
        module = copy.deepcopy(given, derived)
        # A user's own `train` or `to` may return nothing.
        module.to("cpu", torch.float32)
        module.eval()
        return module
    except Exception as error:  # it is the user's code
        raise InputError(
            f"{type(given).__name__} cannot be copied ({first_line(error)}), and vitedge works on "
            "a copy. Build it afresh, and load its `state_dict()` into that."
        ) from error


def _made_plain(module: nn.Module) -> Any:
    """With any adapters merged, and its weights frozen."""
    holder = nn.Sequential(module)
    for parent in holder.modules():
        for key, part in parent.named_children():
            plain = _unwrapped(part)
            plain = plain.merge_and_unload() if hasattr(plain, "merge_and_unload") else plain
            if plain is not part:
                setattr(parent, key, plain)
    for parameter in holder.parameters():
        parameter.requires_grad_(False).grad = None
    return holder[0]


def _unwrapped(module: Any) -> Any:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(module._orig_mod) if "_orig_mod" in module._modules else module


def _library(module: object) -> str | None:
    if hasattr(module, "pretrained_cfg") and hasattr(module, "num_classes"):
        return "timm"
    home = type(module).__module__
    if home.startswith("transformers.") and hasattr(module, "base_model_prefix"):
        return "transformers"
    return "torchvision" if home.startswith("torchvision.models.") else None


def _known_part(module: nn.Module) -> Any:
    """The outermost model of a library, if it is most of the module."""
    least = sum(each.numel() for each in module.parameters()) / 2
    parts = (part for part in module.modules() if _library(part))
    return next((x for x in parts if sum(each.numel() for each in x.parameters()) > least), None)


def _name_of(module: Any) -> str:
    if _library(module) == "timm":
        return str(module.pretrained_cfg.get("architecture", type(module).__name__))
    if isinstance(module, torch.jit.ScriptModule):
        return str(module.original_name)
    return str(getattr(module, "name_or_path", None) or type(module).__name__)


def _own_size(module: Any) -> tuple[int, int] | None:
    config = getattr(module, "config", None)
    places = (
        getattr(getattr(module, "patch_embed", None), "img_size", None),
        getattr(module, "pretrained_cfg", {}).get("input_size", ())[1:],
        (found := _published_preprocessing(module)) and found.size,
        getattr(getattr(config, "vision_config", config), "image_size", None),
        getattr(module, "image_size", None),
    )
    return next(map(as_pair, filter(None, places)), None)


def _published_preprocessing(known: Any) -> Preprocessing | None:
    """That of the weights which it started from."""
    with suppress(*MISFITS):
        if _library(known) == "timm":
            config = known.pretrained_cfg
            return from_timm.preprocessing_of(config, tuple(config["input_size"][1:]))
        if getattr(known, "name_or_path", "") and (found := find_processor(known.name_or_path)):
            return preprocessing_of(*found)[0]
    return None


def _recorded(
    module: nn.Module, sizes: list[tuple[int, int]], is_grey: bool, name: str
) -> tuple[OnPixels, Recording]:
    """At the first size at which it runs, in colour or else in grey."""
    if not sizes:
        raise InputError(
            f"Nothing says what size of image {name} takes. Give your `transform`, or `size`."
        )
    errors = []
    for size, takes_grey in product(sizes, [True] if is_grey else [False, True]):
        whole, generator = OnPixels(module, takes_grey).eval(), torch.Generator().manual_seed(0)
        # A tint for each, as noise alone looks all the same to a model.
        pixels = torch.randn(TRIAL_IMAGES, 3, *size, generator=generator)
        pixels += torch.randn(TRIAL_IMAGES, 3, 1, 1, generator=generator)
        try:
            recording = record(whole, pixels)
        except InputError:
            raise
        except Exception as error:  # it is the user's code
            errors.append(error)
        else:
            _check_outputs(recording, name)
            whole.is_lone = is_map(recording.outputs) and recording.outputs.shape[1] == 1
            if recording.are_chances or whole.is_lone:
                whole.undone = recording.activation
                recording = replace(record(whole, pixels), activation=whole.undone)
            return whole, recording
    raise InputError(
        f"{name} does not run on a batch of images of {sizes[0][0]} x {sizes[0][1]} px "
        f"({first_line(errors[0])}). Give a module that takes only pixels, and its `transform` or "
        "`size`."
    ) from errors[0]


def _check_outputs(recording: Recording, name: str) -> None:
    outputs, last = recording.outputs, recording.last
    picked_from = last.earlier if last and last.name in ("getitem", "select") else None
    is_chance = picked_from and picked_from.name in LAST_ACTIVATIONS
    lacks_some = picked_from and is_chance and picked_from.before.shape != outputs.shape
    if lacks_some or len(outputs) != TRIAL_IMAGES or not outputs.is_floating_point():
        raise InputError(
            f"{name} does not give logits or an embedding for each image. Give a module that ends "
            "in all of its logits."
        )
    if not outputs.isfinite().all():
        raise InputError(f"{name} gives NaN or infinite values. Check its weights.")


def _best_form(whole: OnPixels, known: Any, recording: Recording, name: str) -> Model:
    size, why = recording.size, None
    preprocessing = (_published_preprocessing(known) or usual_preprocessing(size)).at_size(*size)
    licence = getattr(known, "pretrained_cfg", {}).get("license")

    def carded(network: ViT | Wrapped) -> Model:
        return with_card(network, name, None, preprocessing, licence)

    if is_map(recording.outputs):
        return carded(_as_graph(whole, recording, name))
    vits = [part for part in whole.modules() if is_known_vit(part)]
    ways = list(_as_its_library_has_it(whole.module, known, preprocessing))
    if vits:
        ways.insert(0, lambda: carded(as_our_vit(whole, vits[0], recording)))
    for way in ways:
        try:
            with silenced():
                model = way()
            if is_close(model.network(recording.pixels), recording.outputs):
                model.card.source.name = name
                return model
        except MISFITS as error:
            why = why or (str(error) if isinstance(error, UnknownPartError) else None)
    if vits:
        log.warning(
            "%s holds a ViT, but %s. So it is traced as it is, and takes only the passes that any "
            "network does.",
            *(name, why or "our copy of it gives other outputs"),
        )
    return carded(_as_graph(whole, recording, name))


def _as_its_library_has_it(
    module: nn.Module, known: Any, preprocessing: Preprocessing
) -> Iterator[Callable[[], Model]]:
    """Just as its weights would load from a file."""
    size, library = preprocessing.size, known is not None and _library(known)

    def resized(load: Callable[[], Model]) -> Model:
        model = load()
        model.resize(size)
        return model

    if library == "timm" and from_timm.is_plain_vit(known):
        yield lambda: from_timm.convert(copy.deepcopy(known), "")
    elif library == "timm":
        config = known.pretrained_cfg
        name = ".".join(filter(None, [config["architecture"], config.get("tag")]))
        if timm.is_model(config["architecture"]):
            yield partial(resized, partial(from_timm.load, name, module.state_dict(), size=size))
    elif library == "torchvision" and (found := from_torchvision.architecture_of(known)):
        yield partial(resized, partial(from_torchvision.load, found, module.state_dict()))
    elif library == "transformers" and type(known).__name__.endswith(CLASSIFIER_ENDINGS):
        yield lambda: from_transformers.rebuilt(known, preprocessing)


def _as_graph(whole: OnPixels, recording: Recording, name: str) -> Wrapped:
    size = recording.size
    graph = trace(fused(whole), size, name)
    drop_last_activation(graph.graph)
    body, head = (
        (channels_last(graph), nn.Identity()) if is_map(recording.outputs) else split_head(graph)
    )
    network, is_same = Wrapped.of_graph(body, head, name, recording.outputs.shape[1], size), False
    with suppress(RuntimeError, TypeError, ValueError):
        is_same = is_close(network(recording.pixels), recording.outputs)
    if not is_same and isinstance(whole.module, torch.jit.ScriptModule):
        raise InputError(
            f"{name} is TorchScript with loops or branches, which cannot be followed. Give the "
            "module that it was made from."
        )
    if not is_same:
        raise InputError(
            f"{name} gives other outputs once it is traced. What it does must not depend on the "
            "pixels' values, on the batch size, or on chance."
        )
    if isinstance(network.module, GraphModule) and (opaque := network.module.opaque):
        log.info("No gradient passes %s, so no layer before that can train.", ", ".join(opaque))
    return network
