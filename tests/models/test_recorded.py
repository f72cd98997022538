"""All that a checkpoint holds is used, known not to matter, or named in a refusal."""

from argparse import Namespace

import pytest
import timm
import torch
from tiny import SIDE, VIT, error, save_timm, scrambled, timm_vit
from torch.nn.utils import prune

from vitedge import InputError
from vitedge.models.framing import Framing
from vitedge.models.model import load_checkpoint, save_checkpoint
from vitedge.models.spec import ModelSpec

PIXELS = torch.randn(4, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
LEVELS = {"pixel_mean": torch.tensor([127.5, 51, 102]), "pixel_std": torch.full((3, 1, 1), 51.0)}


@pytest.fixture
def loaded(tmp_path):
    def load(content, model=None, **framing):
        torch.save(content, tmp_path / "w.pth")
        model = model or save_timm(tmp_path / "timm", timm_vit(), [], VIT)
        return ModelSpec(str(model), tmp_path / "w.pth", framing=Framing(**framing)).load()

    return load


def under(prefix, module):
    return {f"{prefix}.{name}": tensor for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize(
    ("options", "args"),
    [
        ({"global_pool": "avg"}, {"global_pool": True}),
        ({"global_pool": "avg", "class_token": False}, {}),
        ({"init_values": 0.5}, {}),
        (
            {"global_pool": "avg", "fc_norm": False},
            {"gp": "avg", "model_kwargs": {"fc_norm": False}},
        ),
        ({"global_pool": "max"}, {"gp": "max"}),
        ({"act_layer": "relu"}, {"model_kwargs": {"act_layer": "relu"}}),
    ],
)
def test_a_variant_is_read_from_the_tensors_or_the_arguments(loaded, options, args):
    module = timm_vit(**options)
    model = loaded({"model": module.state_dict(), "args": Namespace(lr=0.1, **args)})
    assert error(model.network(PIXELS), module(PIXELS)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fastvit_t8", "repvit_m0_9"])
def test_fused_weights_load_and_are_stored(loaded, name, tmp_path):
    module = scrambled(timm.create_model(name, num_classes=3), spread=0.02)
    model = loaded(timm.utils.reparameterize_model(module).state_dict(), name)
    save_checkpoint(model, tmp_path / "stored")
    found = load_checkpoint(tmp_path / "stored").network(PIXELS)
    torch.testing.assert_close(found, module(PIXELS), rtol=1e-3, atol=1e-4)


def test_masks_and_a_head_saved_apart_are_used_and_training_state_is_not(loaded):
    body, head = timm_vit(num_classes=0), torch.nn.Linear(32, 4).requires_grad_(False)
    prune.l1_unstructured(body.blocks[0].mlp.fc1, "weight", 0.5)
    tensors = under("model", body) | {
        "criterion.weight": torch.ones(4),
        "val_acc.tp": torch.ones(4),
    }
    optimiser = {"state": {0: {"exp_avg": torch.ones(3)}}}
    others = {"optimizer": optimiser, "rng_state": torch.ones(9), "best": torch.tensor(0.5)}
    model = loaded({"state_dict": tensors, "classifier": head.state_dict(), **others})
    assert error(model.network(PIXELS), head(body(PIXELS))) < 1e-3


def test_recorded_preprocessing_and_names_are_used_unless_the_user_gives_others(loaded):
    args = {"mean": [0.1, 0.2, 0.3], "std": [0.4] * 3, "interpolation": "bilinear", "crop_pct": 0.8}
    names = {"class_to_idx": {"b": 0, "a": 1}}
    content = {"model": timm_vit(num_classes=2).state_dict(), "hyper_parameters": args, **names}
    card = loaded(content, std=[0.5]).card
    framing = card.preprocessing
    assert (framing.mean, framing.std) == ((0.1, 0.2, 0.3), (0.5,) * 3) and card.labels == [
        "b",
        "a",
    ]
    assert (framing.interpolation, framing.resize) == ("bilinear", (40, 40))


@pytest.mark.parametrize("prefix", ["model", "backbone"])
@pytest.mark.parametrize("given", [{}, {"mean": [0], "std": [1]}, {"mean": [0.5, 0.2, 0.4]}])
def test_a_modules_own_normalisation_is_the_bundles(loaded, prefix, given):
    framing = loaded(under(prefix, timm_vit()) | LEVELS, **given).card.preprocessing
    assert (framing.mean, framing.std) == ((0.5, 0.2, 0.4), (0.2,) * 3)


@pytest.mark.parametrize(
    ("among", "beside", "said"),
    [
        ({"temperature": torch.ones(1)}, {}, "'temperature' has no place"),
        ({"pixel_mean": torch.ones(3)}, {}, "holds 'pixel_mean'"),
        (LEVELS, {}, "normalises its own pixels"),
        ({}, {"prototypes": torch.ones(10, 32)}, "'prototypes' has no place"),
        ({}, {"best_threshold": 0.3}, "records `best_threshold`"),
        ({}, {"arch": "deit_tiny_patch16_224"}, "trained as deit_tiny_patch16_224"),
        ({}, {"classes": ["a", "b"]}, "names 2 classes"),
        ({}, {"args": {"model_kwargs": {"checkpoint_path": "x"}}}, "`checkpoint_path`"),
    ],
)
def test_what_cannot_be_followed_is_named(loaded, among, beside, said):
    with pytest.raises(InputError, match=said):
        loaded({"state_dict": under("model", timm_vit()) | among, **beside}, mean=[0.9])
