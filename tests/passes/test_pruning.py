import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import compressed, error, exported, timm_vit

from vitedge.models.importers import from_timm
from vitedge.passes import prune
from vitedge.passes.calibration import Covariance
from vitedge.passes.prune import without_inputs

HEAD_WIDTH = 8


def removals(size):
    some = st.lists(st.integers(0, size - 1), unique=True, max_size=min(size - 1, 20))
    return st.lists(some, min_size=4, max_size=4)


@given(heads=removals(4), units=removals(128))
def test_removal_equals_zeroing_in_the_source_library(images, heads, units):
    source = timm_vit()
    model = compressed(
        from_timm.convert(timm_vit(), "tiny"),
        images,
        {"prune_heads": {"remove": heads, "repair": False}},
        {"prune_mlp": {"remove": units, "repair": False}},
    )
    for block, gone_heads, gone_units in zip(source.blocks, heads, units, strict=True):
        block.attn.proj.weight.view(32, 4, HEAD_WIDTH)[:, gone_heads] = 0
        block.mlp.fc2.weight[:, gone_units] = 0
    pixels = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(model.network(pixels), source(pixels), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_each_head_of_deit_tiny_takes_49344_parameters(images, tmp_path):
    model = from_timm.convert(timm.create_model("deit_tiny_patch16_224"), "deit")
    exported(model, tmp_path)
    before = (tmp_path / "model.onnx").stat().st_size
    remove = [[0, 2], [], [1]] + [[]] * 9
    model = compressed(model, images, {"prune_heads": {"remove": remove, "repair": False}})
    exported(model, tmp_path)
    assert model.parameters == 5_717_416 - 3 * 49_344
    saved = before - (tmp_path / "model.onnx").stat().st_size
    assert saved == pytest.approx(4 * 3 * 49_344, abs=100)


def test_the_heads_that_matter_least_go_first(vit, images):
    for block, head in ((0, 2), (2, 1)):
        vit.network.blocks[block].proj.weight.view(32, 4, HEAD_WIDTH)[:, head] *= 1e-3
    model = compressed(vit, images, {"prune_heads": {"ratio": 2 / 16}})
    assert model.card.steps[0]["prune_heads"]["remove"] == [[2], [], [1], []]


def test_a_copied_input_goes_first_and_its_twin_takes_over():
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(16, 8).requires_grad_(False), torch.randn(4000, 16)
    rows[:, 11] = 3 * rows[:, 4] + 1
    covariance = Covariance(16)
    covariance.update(rows)
    elimination = prune.ObsPruner(layer, covariance, torch.eye(8), tokens=1, group=1, step=1)
    [[gone]] = prune.cheapest_groups([elimination], 1)
    assert gone in (4, 11)
    repaired = prune.without_inputs(layer, torch.tensor([gone]), covariance)
    assert error(repaired(rows[:, torch.arange(16) != gone]), layer(rows)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prune_heads", "prune_mlp"])
def test_repair_lowers_the_error_on_new_images(name, images, unseen):
    def error_with(repair):
        model = from_timm.convert(timm_vit(), "tiny")
        model = compressed(model, images, {name: {"ratio": 0.25, "repair": repair}})
        return error(model.network(unseen), timm_vit()(unseen))

    assert error_with(True) < 0.7 * error_with(False)


def test_repair_is_the_least_squares_fit():
    torch.manual_seed(0)
    rows = torch.randn(20_000, 6) @ (torch.eye(6) + 0.2 * torch.randn(6, 6)) + 3
    layer = torch.nn.Linear(6, 4).requires_grad_(False)
    covariance = Covariance(6)
    for part in rows.split(999):
        covariance.update(part)
    repaired = without_inputs(layer, torch.tensor([1, 4]), covariance)
    kept = rows[:, [0, 2, 3, 5]]
    design = torch.nn.functional.pad(kept, (0, 1), value=1)
    best = design @ torch.linalg.lstsq(design, layer(rows)).solution
    assert error(repaired(kept), best) < 0.02


@pytest.mark.parametrize("ratio", [0, 0.3, 0.75])
def test_a_ratio_removes_that_share_and_leaves_every_block_some(vit, images, ratio):
    steps = {"prune_heads": {"ratio": ratio}}, {"prune_mlp": {"ratio": ratio}}
    blocks = compressed(vit, images, *steps).network.structure.blocks
    assert sum(block.heads for block in blocks) == 16 - round(16 * ratio)
    assert sum(block.mlp_width for block in blocks) == 512 - round(512 * ratio)
    assert all(block.heads and block.mlp_width for block in blocks)


def test_an_idle_block_is_the_one_dropped(vit, images, unseen):
    idle = vit.network.blocks[2]
    for tensor in (*idle.proj.parameters(), *idle.fc2.parameters()):
        tensor.zero_()
    expected = vit.network(unseen)
    model = compressed(vit, images, {"drop_blocks": {"ratio": 0.25}})
    assert len(model.network.blocks) == 3
    torch.testing.assert_close(model.network(unseen), expected)


@pytest.mark.parametrize("size", [(24, 24), (16, 48)])
def test_resizing_matches_timm(vit, images, size):
    source = timm_vit()
    source.set_input_size(img_size=size)
    model = compressed(vit, images, {"resize": {"size": size}})
    pixels = torch.from_numpy(model.card.preprocessing.load(images[0].path))[None]
    assert pixels.shape[2:] == size
    torch.testing.assert_close(model.network(pixels), source(pixels), rtol=0, atol=1e-4)
