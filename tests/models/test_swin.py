"""Pruning a Swin, held against the source library with the same parts zeroed."""

import copy

import pytest
import torch
from families import FAMILIES, tiny_torchvision
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny import compressed, error, pixels_of, scrambled
from torchvision.models.swin_transformer import ShiftedWindowAttention

from vitedge.models.loading import load_model
from vitedge.models.swin import WindowAttention, swin_blocks

HEADS, UNITS = (2, 2, 4, 4), (32, 32, 64, 64)
SWINS = [family for family in FAMILIES if family.title == "Swin"]


@pytest.fixture(params=SWINS, ids=str)
def swin(request, tmp_path, monkeypatch):
    monkeypatch.setattr("torchvision.models.get_model", tiny_torchvision)
    torch.manual_seed(0)
    model = load_model(*request.param.save(tmp_path)[0])
    model.resize((32, 32))
    return model


def removals(sizes):
    return st.tuples(*(st.lists(st.integers(0, n - 1), max_size=n // 2) for n in sizes)).map(list)


@pytest.mark.slow
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(heads=removals(HEADS), units=removals(UNITS))
def test_removal_equals_zeroing(swin, images, heads, units):
    zeroed = copy.deepcopy(swin.network.module)
    for block, its_heads, its_units in zip(swin_blocks(zeroed), heads, units, strict=True):
        block.proj.weight.view(block.proj.out_features, -1, 4)[:, its_heads] = 0
        block.fc2.weight[:, its_units] = 0
    steps = {"prune_heads": {"remove": heads, "repair": False}}
    steps |= {"prune_mlp": {"remove": units, "repair": False}}
    pruned, pixels = compressed(copy.deepcopy(swin), images, steps), torch.randn(3, 3, 32, 32)
    expected = zeroed(pixels)
    assert error(pruned.network(pixels), getattr(expected, "logits", expected)) < 1e-3
    left = [size - len(set(gone)) for size, gone in zip(HEADS, heads, strict=True)]
    assert [block.heads for block in pruned.network.structure.blocks] == left


@pytest.mark.slow
def test_a_head_that_says_nothing_goes_first_and_repair_helps(swin, images, colours):
    swin.network.blocks[2].proj.weight[:, 4:8] = 0
    pixels = pixels_of(swin, colours / "val")
    expected = swin.network(pixels)

    def after(step):
        return compressed(copy.deepcopy(swin), images, step)

    one_less = after({"prune_heads": {"ratio": 0.1}})
    assert one_less.card.steps[-1]["prune_heads"]["remove"] == [[], [], [1], []]
    with_repair, without = (
        error(after({"prune_mlp": {"ratio": 0.4, "repair": repair}}).network(pixels), expected)
        for repair in (True, False)
    )
    assert with_repair < 0.7 * without


@given(
    height=st.integers(1, 9), width=st.integers(1, 9), rows=st.integers(2, 4), shifted=st.booleans()
)
def test_our_windows_are_torchvisions_at_any_size(height, width, rows, shifted):
    theirs = scrambled(ShiftedWindowAttention(6, [rows, 3], [rows // 2 * shifted, shifted * 1], 2))
    maps = torch.randn(2, height, width, 6, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(WindowAttention(theirs)(maps), theirs(maps), atol=1e-5, rtol=1e-4)
