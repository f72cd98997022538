"""Saving a model as tensors and JSON, so that loading one never runs its code."""

from pathlib import Path

from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from vitedge.models.card import Card
from vitedge.models.graphs.module import GraphModule
from vitedge.models.model import Model
from vitedge.models.structure import Record, Structure
from vitedge.models.vit import ViT, assemble, linear_from
from vitedge.models.wrapped import Wrapped, build_module
from vitedge.runtime.manifest import read_versioned_json
from vitedge.support.errors import InputError, first_line

FORMAT_VERSION = 6
CHECKPOINT_FOLDER = "checkpoint"
STRUCTURE_FILE = "structure.json"
WEIGHTS_FILE = "model.safetensors"
GRAPH_FILE = "quantized.onnx"
BODY_FILE = "body.onnx"


class _Description(Record):
    format_version: int
    network: Structure = Field(discriminator="kind")
    card: Card


def save_checkpoint(model: Model, folder: Path) -> None:
    folder.mkdir()
    network, structure = model.network, model.network.structure
    description = _Description(format_version=FORMAT_VERSION, network=structure, card=model.card)
    (folder / STRUCTURE_FILE).write_text(description.model_dump_json(indent=1), encoding="utf-8")
    tensors = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    try:
        save_file(tensors, folder / WEIGHTS_FILE)
    except SafetensorError as error:  # as when the disk is full
        raise OSError(f"{folder / WEIGHTS_FILE} cannot be written ({error})") from error
    # safetensors writes owner-only files; a bundle is there to be shared.
    (folder / WEIGHTS_FILE).chmod((folder / STRUCTURE_FILE).stat().st_mode)
    if network.is_traced and isinstance(network.module, GraphModule):
        (folder / BODY_FILE).write_bytes(network.module.body)
    if network.is_traced and network.quantized_graph:
        (folder / GRAPH_FILE).write_bytes(network.quantized_graph)


def load_checkpoint(folder: Path) -> Model:
    record = read_versioned_json(folder / STRUCTURE_FILE, FORMAT_VERSION)
    try:
        description = _Description.model_validate(record)
        return Model(_load_network(description.network, folder), description.card)
    except (SafetensorError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"The checkpoint in {folder} is damaged ({first_line(error)}). Copy or make it again."
        ) from error


def _load_network(structure: Structure, folder: Path) -> ViT | Wrapped:
    tensors = load_file(folder / WEIGHTS_FILE)
    if not structure.is_traced:
        return assemble(structure, tensors)
    if structure.has_own_layers:
        weight = tensors.get("module.head.weight")
        head = nn.Identity() if weight is None else linear_from(weight, tensors["module.head.bias"])
        network = Wrapped(structure, GraphModule((folder / BODY_FILE).read_bytes(), head))
    else:
        network = Wrapped(structure, build_module(structure))
    network.load_state_dict(tensors)
    if structure.scheme:
        network.quantized_graph = (folder / GRAPH_FILE).read_bytes()
    return network
