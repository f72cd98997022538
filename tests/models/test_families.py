"""One contract for every family: it imports, takes or refuses each pass, saves and exports."""

import copy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from families import FAMILIES, FULL_DEPTH, TAKES, support_table, tiny_torchvision
from tiny import COLOURS, SIDE, compressed, error, exported, pixels_of

from vitedge.models.checkpoint import load_checkpoint, save_checkpoint
from vitedge.models.loading import load_model
from vitedge.models.onnx_cleanup import with_outputs
from vitedge.passes import PASSES
from vitedge.pipeline.recipe import Recipe
from vitedge.runtime.backends.onnxruntime_backend import open_session, session_options
from vitedge.support.errors import InputError
from vitedge.training.settings import Finetuning
from vitedge.training.supervised import train_fully
from vitedge.training.task import Task

LAYERS = "Conv", "Gemm", "MatMul"
FEW = {"images": 8, "pruning_images": 8}
IN_FLOAT = {
    "resize": {"scale": 0.7},
    "drop_blocks": {"remove": [1]},
    "reduce_tokens": {"keep": 0.5},
    "prune_heads": {"ratio": 0.25},
    "prune_mlp": {"ratio": 0.25},
    "distill": {"epochs": 1, "images": 8},
    "fit_head": {},
}
ROUNDING = {"quantize": {}, "qat": {"epochs": 1, "images": 8}}
ALONE = {"quantize_weights": {"method": "rtn"}, "shrink": {"images": 18}}


def test_every_pass_is_in_the_contract():
    assert {*IN_FLOAT, *ROUNDING, *ALONE} == set(PASSES)


def test_the_docs_have_the_table_of_these_families():
    assert support_table() in (Path(__file__).parents[2] / "docs/models.md").read_text()


def same_after_reloading(model, pixels, folder):
    """Give the exported file's logits."""
    folder.mkdir(parents=True)
    save_checkpoint(model, folder / "checkpoint")
    again = load_checkpoint(folder / "checkpoint")
    assert again.identity() == model.identity()
    assert torch.equal(again.network(pixels), model.network(pixels))
    return exported(again, folder)(pixels)


def layer_errors(model, pixels):
    """Of each quantized layer, against its float form on the same input, so that none adds up."""
    rounded, exact = (
        onnx.load_from_string(model.network.quantized_graph),
        model.network.float_graph(),
    )
    kinds = {node.output[0]: node.op_type for node in rounded.graph.node}
    weights = {
        node.output[0]: node.input[1] for node in rounded.graph.node if node.op_type in LAYERS
    }
    names = [name for name in weights if kinds.get(weights[name]) == "DequantizeLinear"]
    known = kinds.keys() | {each.name for each in rounded.graph.initializer}
    rounded.graph.initializer.extend(
        each for each in exact.graph.initializer if each.name not in known
    )
    for node in exact.graph.node:
        if node.output[0] in names:
            node.name, node.output[0] = "", f"{node.output[0]}.exact"
        if node.output[0] not in known and node.op_type in (*LAYERS, "Identity"):
            rounded.graph.node.append(node)
    wanted = [each for name in names for each in (name, f"{name}.exact")]
    file = with_outputs(rounded, [name for name in wanted if name != "logits"])
    values = open_session(file, session_options(1, for_gpu=True)).run(
        wanted, {"pixels": pixels.numpy()}
    )
    pairs = zip(values[::2], values[1::2], strict=True)
    return [
        np.linalg.norm(found - expected) / np.linalg.norm(expected) for found, expected in pairs
    ]


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_the_contract(family, images, colours, tmp_path, monkeypatch):
    monkeypatch.setattr("torchvision.models.get_model", tiny_torchvision)
    torch.manual_seed(0)
    given, source = family.save(tmp_path)
    model, takes = load_model(*given), TAKES[family.kind]
    noise = torch.randn(3, 3, *model.card.preprocessing.size)
    assert error(model.network(noise), source(noise)) < 1e-3

    if max(model.card.preprocessing.size) > 2 * SIDE:
        model.resize((3 * SIDE, 2 * SIDE) if family.kind == "vit" else (SIDE + 8, SIDE))
    task = Task(images[::3])
    model.reset_head(list(COLOURS))
    train_fully(model, task, Finetuning(epochs=1), "tiny")
    settings = IN_FLOAT | ROUNDING | ALONE
    if family.kind != "vit":
        settings["resize"] = {"size": 2 * SIDE}
    for name in sorted(set(PASSES) - takes):
        with pytest.raises(InputError, match=f"cannot run `{name}`"):
            Recipe("any", (PASSES[name](**settings[name]),)).check(model)

    def after(model, names):
        steps = [{name: settings[name]} for name in names if name in takes]
        return compressed(copy.deepcopy(model), images, *steps, calibration=FEW, task=task)

    small = after(model, IN_FLOAT)
    assert (small.parameters < model.parameters) == ("prune_mlp" in takes)
    pixels = pixels_of(small, colours / "val")
    expected = small.network(pixels)
    assert error(same_after_reloading(small, pixels, tmp_path / "float"), expected) < 1e-3
    rounded = after(small, ROUNDING)
    assert rounded.precision == "int8"
    found = same_after_reloading(rounded, pixels, tmp_path / "int8")
    assert torch.equal(found, exported(rounded, tmp_path)(pixels))
    if family.kind == "vit":
        assert error(found, rounded.network(pixels)) < 0.02
    else:
        errors = layer_errors(rounded, pixels)
        # In a full-depth CNN, the amplified rounding takes late inputs outside their ranges.
        assert np.median(errors) < 0.025 and max(errors[:30]) < 0.06 and max(errors) < 0.3
        assert family.name in FULL_DEPTH or error(found, rounded.network(pixels)) < 0.1
    for name in takes.intersection(ALONE):
        assert after(model, [name]).identity() != model.identity()
