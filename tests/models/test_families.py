"""One contract for every family: it imports, takes or refuses each pass, saves and exports."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from families import FAINT_SIGNAL, FAMILIES, FULL_DEPTH, TAKES, support_table, tiny_torchvision
from tiny import COLOURS, SIDE, compressed, error, exported, pixels_of

from vitedge.models.loading import load_model
from vitedge.models.model import load_checkpoint, save_checkpoint, weights_sha256
from vitedge.passes import PASSES
from vitedge.pipeline.recipe import Recipe
from vitedge.support.constraints import Constraints
from vitedge.support.messages import InputError
from vitedge.training.problem import Problem
from vitedge.training.settings import Effort
from vitedge.training.teach import finetune

FEW = {"images": 16, "pruning_images": 8}
IN_FLOAT = {
    "resize": {"scale": 0.7},
    "drop_blocks": {"remove": [1]},
    "reduce_tokens": {"keep": 0.5},
    "prune_heads": {"ratio": 0.25},
    "prune_mlp": {"ratio": 0.25},
    "low_rank": {"ratio": 0.05},
    "distill": {"epochs": 1, "images": 8},
    "fit_head": {},
    "teach": {"epochs": 1, "labelled": 12, "unlabelled": 0, "blocks": 2},
}
ROUNDING = {"quantize": {}, "qat": {"epochs": 1, "images": 8}}
ALONE = {"quantize_weights": {"method": "rtn"}, "shrink": {"images": 18}}


def test_every_pass_is_in_the_contract():
    assert {*IN_FLOAT, *ROUNDING, *ALONE, "student", "limit_bank"} == set(PASSES)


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
    """Of each quantized layer, against its float form on the exact input, so that none adds up."""
    simulation, values = model.network.simulation, {}
    simulation.graph(pixels, values.__setitem__)
    for each in simulation.layers:
        if each.rounding:
            given, expected = values[each.layer.input], values[each.layer.output]
            found = each.layer.run(each.rounding(given), each.rounded_weight(), each.bias)
            found, expected = map(each.layer.as_rows, (found, expected))
            # Its bias and its scales also make up for the errors of the layers before it.
            found = (found - found.mean(0)) * (expected.std(0) / found.std(0)).nan_to_num(0, 0)
            yield float((found + expected.mean(0) - expected).norm() / expected.norm())


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_the_contract(family, vit, images, colours, tmp_path, monkeypatch):
    monkeypatch.setattr("torchvision.models.get_model", tiny_torchvision)
    torch.manual_seed(0)
    given, source = family.save(tmp_path)
    model, takes = load_model(*given), TAKES[family.kind]
    noise = torch.randn(3, 3, *model.card.preprocessing.size)
    assert error(model.network(noise), source(noise)) < 1e-3

    if max(model.card.preprocessing.size) > 2 * SIDE:
        model.resize((3 * SIDE, 2 * SIDE) if family.kind == "vit" else (SIDE + 8, SIDE))
    labelled = images[::3]
    model.reset_head(list(COLOURS))
    finetune(model, Problem(labelled=labelled), Effort(epochs=1), "tiny")
    settings = IN_FLOAT | ROUNDING | ALONE
    if family.kind != "vit":
        settings["resize"] = {"size": 2 * SIDE}
    for name in sorted(set(settings) - takes):
        with pytest.raises(InputError, match=f"cannot run `{name}`"):
            Recipe("any", (PASSES[name](**settings[name]),)).check(model)

    def after(model, names, **problem):
        steps = [{name: settings[name]} for name in names if name in takes]
        return compressed(
            copy.deepcopy(model), images, *steps, calibration=FEW, labelled=labelled, **problem
        )

    small = after(model, IN_FLOAT)
    assert (small.parameters < model.parameters) == ("prune_mlp" in takes)
    pixels = pixels_of(small, colours / "val")
    expected = small.network(pixels)
    assert error(same_after_reloading(small, pixels, tmp_path / "float"), expected) < 1e-3
    vit.reset_head(list(COLOURS)[::-1])
    student = {"student": {"model": str(tmp_path / "float/checkpoint")}}
    taught = compressed(vit, labelled, student, labelled=labelled)
    assert (taught.parameters, taught.card.labels[0]) == (small.parameters, "blue")
    assert taught.head[1].weight.any() and not torch.equal(
        taught.head[1].weight, small.head[1].weight
    )
    rounded = after(small, ROUNDING)
    assert rounded.precision == "int8"
    found = same_after_reloading(rounded, pixels, tmp_path / "int8")
    assert torch.equal(found, exported(rounded, tmp_path)(pixels))
    if family.kind == "vit":
        assert error(found, rounded.network(pixels)) < 0.02
    else:
        assert error(rounded.network.simulation.graph(pixels), expected) < 1e-3
        errors = list(layer_errors(rounded, pixels))
        # In a full-depth CNN, late inputs fall outside the ranges that a few images showed.
        assert np.median(errors) < 0.025 and max(errors[:30]) < 0.06 and max(errors) < 0.3
        assert max(rounded.network.gaps_from_simulation(pixels)) < 0.05
        if family.name not in FULL_DEPTH:
            assert error(found, expected) < (0.25 if family.name in FAINT_SIGNAL else 0.1)
    for name in takes.intersection(ALONE):
        # On so few images, `shrink` rightly changes nothing unless its budget is wide. Where the
        # size is fixed it only quantizes, which a traced network keeps in its graph. Others are
        # first enlarged, as some are at their least size.
        start = after(model, ["resize"]) if name == "shrink" and family.kind != "vit" else model
        changed = after(start, [name], constraints=Constraints(max_drop=100)).network
        if name == "shrink" and "resize" not in takes:
            assert changed.quantized_graph
        else:
            assert weights_sha256(changed) != weights_sha256(model.network)
