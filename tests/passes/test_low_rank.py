import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from tiny import TARGET, compressed, error, exported, timm_vit
from torch.utils.flop_counter import FlopCounterMode

import vitedge
from vitedge.models.importers import from_timm
from vitedge.passes import low_rank
from vitedge.passes.calibration import Covariance
from vitedge.pipeline.build import context_for
from vitedge.pipeline.recipe import Recipe
from vitedge.support.messages import InputError
from vitedge.training.problem import Problem

RANKS = [{"qkv": 20, "fc1": 20}, {}, {"fc2": 20}, {"qkv": 20, "fc1": 20, "fc2": 20}]
ANY_RANKS = st.dictionaries(st.sampled_from(["qkv", "fc1", "fc2"]), st.integers(1, 23))


def outputs(block, name, rows):
    if name == "qkv":
        inner = block.qkv_basis(rows)
        return torch.cat([block.query(inner), block.key(inner), block.value(inner)], dim=1)
    return block.fc1(block.fc1_basis(rows)) if name == "fc1" else block.fc2_basis(block.fc2(rows))


def pixels_for(model, images):
    return torch.stack([torch.from_numpy(model.card.preprocessing.load(x.path)) for x in images])


@pytest.mark.slow
@given(name=st.sampled_from(["qkv", "fc1", "fc2"]), rank=st.integers(1, 23))
def test_the_factors_give_the_principal_components_that_scikit_learn_finds(name, rank):
    block = from_timm.convert(timm_vit(), "tiny").network.blocks[0]
    inputs = 128 if name == "fc2" else 32
    rows = 1 + torch.randn(500, inputs) * 0.9 ** torch.arange(inputs)
    before, covariance = outputs(block, name, rows), Covariance(32)
    covariance.update(before if name == "fc2" else rows)
    low_rank.factor(block, name, rank, covariance)
    pca = PCA(rank, svd_solver="full").fit(before.double())
    expected = torch.as_tensor(pca.inverse_transform(pca.transform(before.double()))).float()
    assert error(outputs(block, name, rows), expected) < 1e-3


@pytest.mark.slow
@given(ranks=st.lists(ANY_RANKS, min_size=4, max_size=4))
def test_the_file_and_the_count_of_work_follow_any_ranks(images, tmp_path_factory, ranks):
    model = from_timm.convert(timm_vit(), "tiny")
    cuts = {"low_rank": {"ranks": ranks}}, {"prune_mlp": {"remove": [[1, 5]] * 4}}
    model, pixels = compressed(model, images[:8], *cuts), torch.randn(1, 3, 32, 32)
    shape, file = model.network.structure, exported(model, tmp_path_factory.mktemp("file"))
    assert [block.ranks for block in shape.blocks] == ranks
    assert shape.layer_names == [name for name, _ in model.network.linears()]
    with FlopCounterMode(display=False) as counter:
        torch.testing.assert_close(file(pixels), model.network(pixels), rtol=0, atol=1e-4)
    in_layers = counter.get_flop_counts()["Global"][torch.ops.aten.addmm] / 2
    assert shape.macs(trimmed=True) == in_layers + 2 * (3 * 17 + 1) * 17 * 32


def test_layers_of_low_rank_go_first_and_lose_nothing(vit, images, unseen):
    vit.network.blocks[1].norm2.weight[5:] = 0
    vit.network.blocks[2].fc2.weight[10:] = 0
    before, work = vit.network(unseen), vit.network.macs(trimmed=True)
    model = compressed(vit, images, {"low_rank": {"ratio": 0.115}})
    assert model.card.steps[0]["low_rank"]["ranks"] == [{}, {"fc1": 5}, {"fc2": 10}, {}]
    assert model.network.macs(trimmed=True) <= 0.885 * work
    assert error(model.network(unseen), before) < 1e-3


def test_the_predicted_divergences_are_those_of_really_factoring(vit, images):
    context = context_for(Problem(images, TARGET), vit, Recipe("test"))
    places = list(low_rank.rank_choices(vit.network.structure))
    measured = low_rank.layer_covariances(vit, places, context)
    predicted = low_rank.rank_divergences(vit, measured, context)
    pixels, ratios = pixels_for(vit, context.images.order[-(len(images) // 2) :]), []
    for index, name in places:
        trial = copy.deepcopy(vit)
        low_rank.factor(trial.network.blocks[index], name, 15, measured[index, name])
        real = vit.card.task.divergence(vit.network(pixels), trial.network(pixels)).mean()
        ratios.append(predicted[index, name][15] / real)
    assert 0.7 < torch.stack(ratios).median() < 1.5


def test_the_chosen_ranks_replay_to_the_same_model(vit, images):
    chosen = compressed(copy.deepcopy(vit), images, {"low_rank": {"ratio": 0.3}})
    again = compressed(vit, images, *chosen.card.steps)
    torch.testing.assert_close(again.vit.state_dict(), chosen.vit.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_factors_are_smoothed_exactly_and_quantized(vit, images, mode, tmp_path):
    model = compressed(vit, images, {"low_rank": {"ranks": RANKS}})
    pixels = pixels_for(model, images[:1] + images[-8:])
    expected = model.network(pixels)
    model = compressed(model, images, {"quantize": {"mode": mode, "float_layers": []}})
    assert "layers.3.fc2_basis" in model.network.structure.quantized
    assert error(exported(model, tmp_path)(pixels), expected) < 0.1
    model.dequantize()
    assert error(model.network(pixels), expected) < 1e-4


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"ratio": 0.9}], "Use at most 0.59"),
        ([{"ranks": [{}]}], "has 1 entries, and the model has 4 blocks"),
        ([{"ranks": [{}, {"qkv": 24}, {}, {}]}], "no work in qkv of block 1. Use at most 23"),
        ([{"ranks": RANKS}, {"ranks": RANKS}], "qkv of block 0 is already factored"),
    ],
)
def test_ranks_that_cannot_be_are_refused(vit, images, steps, message):
    with pytest.raises(InputError, match=message):
        compressed(vit, images, *({"low_rank": step} for step in steps))


@pytest.mark.slow
def test_a_run_shows_its_ranks(vit_folder, colours, tmp_path):
    (recipe := tmp_path / "split.yaml").write_text(f"passes: [low_rank: {{ranks: {RANKS}}}]")
    vitedge.compress(vit_folder, colours, tmp_path / "run", recipe=recipe, baselines=["none"])
    page = (tmp_path / "run/report.html").read_text()
    assert "qkv 20, fc1 20, fc2 20" in page and "fc2_basis" in page
    assert [block.ranks for block in vitedge.inspect_model(tmp_path / "run").blocks] == RANKS
