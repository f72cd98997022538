"""What hybrids need beyond the contract in `test_families.py`."""

from collections import Counter

import pytest
import timm
import torch
from families import FAMILIES
from tiny import compressed, scrambled

from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.support.messages import InputError


def loaded(name, folder):
    torch.manual_seed(0)
    return load_model(*next(each for each in FAMILIES if str(each) == name).save(folder)[0])


def operators(model):
    return Counter(node.op_type for node in model.network.float_graph().graph.node)


def test_fastvits_training_branches_are_fused_in_the_file_and_kept_in_the_model(tmp_path):
    model = loaded("timm-FastViT", tmp_path)
    before = model.identity()
    as_timm_deploys_it = timm.utils.reparameterize_model(model.network.module)
    convolutions = [
        sum(isinstance(each, torch.nn.Conv2d) for each in module.modules())
        for module in (as_timm_deploys_it, model.network)
    ]
    assert operators(model)["Conv"] == convolutions[0] < convolutions[1]
    assert model.gmacs(trimmed=True) < model.gmacs() and model.identity() == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm-LeViT", "Hugging_Face-LeViT"])
def test_levit_has_one_head_and_no_batch_norm_between_its_layers(name, tmp_path):
    model = loaded(name, tmp_path)
    assert operators(model)["Gemm"] == 1 and operators(model)["BatchNormalization"] <= 1
    pixels = torch.randn(2, 3, *model.card.preprocessing.size)
    features, logits = model.network.features_and_logits(pixels)
    torch.testing.assert_close(model.head[1](features), logits)


@pytest.mark.parametrize("name", ["timm-LeViT", "timm-TinyViT", "Hugging_Face-LeViT"])
def test_attention_biases_are_read_anew_once_they_have_changed(name, tmp_path):
    network = loaded(name, tmp_path).network
    pixels = torch.randn(2, 3, *network.structure.image_size)
    before = network(pixels)
    for key, parameter in network.named_parameters():
        if "attention_biases" in key:
            parameter += torch.randn_like(parameter)
    assert not torch.equal(network(pixels), before)


def test_a_head_is_not_fitted_to_half_of_the_logits(images):
    module = scrambled(timm.create_model("pit_ti_distilled_224", num_classes=3, depth=[1, 1, 1]))
    model = from_timm.convert(module, "pit")
    model.card.labels = ["red", "green", "blue"]
    with pytest.raises(InputError, match="does not end in a single linear layer"):
        compressed(model, images, {"fit_head": {}}, labelled=images)
