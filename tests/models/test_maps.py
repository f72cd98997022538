"""A head that reads a map, and tokens that know their patches."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import SIDE, compressed, error, exported, timm_vit

from vitedge.deploy.onnx_file import write_onnx
from vitedge.deploy.targets import find_target
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.models.model import load_checkpoint, save_checkpoint
from vitedge.models.network import TokenReduction
from vitedge.models.token_reduction import reduce_tokens
from vitedge.passes import PASSES
from vitedge.support.messages import InputError

MERGING = {"reduce_tokens": {"keep": [12, 9, 5, 4]}}


def with_a_map_head(model, outputs=5):
    model.network.change_readout("map")
    width = model.network.features(torch.zeros(1, 3, SIDE, SIDE)).shape[-1]
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(outputs, width, generator=random) / width**0.5
    model.network.set_classifier(weight, torch.randn(outputs, generator=random) / 10)
    return model


def test_the_map_is_that_of_timm(unseen):
    model = from_timm.convert(source := timm_vit(), "tiny")
    model.network.change_readout("map")
    [expected] = source.forward_intermediates(unseen, 1, norm=True, intermediates_only=True)
    assert error(model.network.features(unseen).movedim(-1, 1), expected) < 1e-5


@given(seed=st.integers(0, 999), keep=st.integers(1, 11), prefix=st.integers(0, 2))
def test_a_merged_token_lies_along_the_sum_of_those_that_it_owns(seed, keep, prefix):
    random, moves = torch.Generator().manual_seed(seed), []
    tokens, keys = torch.randn(2, 3, prefix + 12, 8, generator=random)
    attention, cut = torch.rand(3, prefix + 12, generator=random), {"keep": keep}
    merged, sizes = reduce_tokens(
        tokens, None, attention, keys, TokenReduction(method="merge", **cut), prefix, moves
    )
    sums = torch.zeros_like(merged).scatter_add(1, moves[0][..., None].expand_as(tokens), tokens)
    assert torch.cosine_similarity(merged, sums, dim=2).min() > 0.9999
    assert torch.equal(sizes, torch.nn.functional.one_hot(moves[0]).sum(1).float())


def test_owners_follow_the_patches_through_every_block(vit, images, unseen):
    *_, last = compressed(vit, images, MERGING).vit.block_outputs(unseen)
    assert last.owners.shape == (len(unseen), 17) and not last.owners[:, 0].any()
    assert torch.equal(last.members.sum(2), last.sizes)


def test_a_pruned_patch_has_no_owner_and_no_map_is_read_of_it(vit, images, unseen):
    pruning = {"method": "prune", "keep": [12, 9, 5, 4]}
    with pytest.raises(InputError, match="pruned ones are gone"):
        PASSES["reduce_tokens"](**pruning).check(with_a_map_head(copy.deepcopy(vit)).vit.structure)
    *_, last = compressed(vit, images, {"reduce_tokens": pruning}).vit.block_outputs(unseen)
    assert (last.owners >= 0).sum(1).tolist() == [1 + 4] * len(unseen)
    with pytest.raises(InputError, match="pruned ones are gone"):
        vit.network.change_readout("map")


@pytest.mark.parametrize("steps", [[], [MERGING]], ids=["whole", "merged"])
@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "jetson-xavier-nx", "tensorrt@10.3"])
def test_the_file_gives_the_same_map(vit, images, unseen, tmp_path, steps, target):
    model, where = compressed(with_a_map_head(vit), images, *steps), find_target(target, "fp32")
    written = write_onnx(model, tmp_path / "model.onnx", rules=where.rules)
    where.check_graph(tmp_path / "model.onnx")
    found, expected = torch.from_numpy(written.engine(unseen.numpy())), model.network(unseen)
    assert found.shape == (len(unseen), 5, 4, 4)
    # A near tie between two tokens may fall either way on an image.
    assert ((found - expected).flatten(1).abs().amax(1) < 1e-3).float().mean() > 0.9
    assert len(found[0].flatten(1).unique(dim=1).T) == (4 if steps else 16)


def test_a_cnn_gives_the_map_that_it_pools(cnn_folder, unseen, tmp_path):
    model = load_model(cnn_folder)
    expected = model.network.module.forward_features(unseen)
    with_a_map_head(model)
    assert error(model.network.features(unseen).movedim(-1, 1), expected) < 1e-4
    save_checkpoint(model, tmp_path / "checkpoint")
    found = exported(load_checkpoint(tmp_path / "checkpoint"), tmp_path)(unseen)
    assert found.shape == (len(unseen), 5, *expected.shape[2:])
    assert error(found, model.network(unseen)) < 1e-4
