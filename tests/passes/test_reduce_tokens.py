import numpy as np
import onnx
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import compressed, exported, timm_vit

from vitedge.models.importers import from_timm
from vitedge.models.network import BlockStructure, TokenReduction, ViTStructure
from vitedge.models.token_reduction import _likest, _rows, merge_in_windows, merge_tokens
from vitedge.passes.cut import ReduceTokens


def test_merging_8_tokens_in_each_of_12_blocks_leaves_101(images):
    model = from_timm.convert(timm.create_model("deit_tiny_patch16_224"), "deit")
    model = compressed(model, images, {"reduce_tokens": {"keep": list(range(188, 99, -8))}})
    tokens, sizes = torch.randn(1, 197, 192), None
    for block in model.network.blocks:
        tokens, sizes = block(tokens, sizes)
    assert tokens.shape[1] == model.network.structure.token_counts()[-1] == 101
    assert sizes.sum() == 197
    assert sizes[0, 0] == 1


def test_a_token_merges_only_within_its_window():
    """Of two rows of four, tokens 1, 4 and 7 are like the first of their 2 x 2 window."""
    angles = torch.tensor([0.0, 0.01, 2, 0, 0.02, 1, 1, 2.03])
    tokens, moves = torch.stack([angles.cos(), angles.sin()], 1)[None], []
    cut = TokenReduction(keep=5, method="merge", columns=4)
    merged, sizes = merge_in_windows(tokens, cut, 0, moves)
    [[places]] = moves
    assert sizes[0, places].tolist() == [3, 3, 2, 1, 3, 1, 1, 2]
    np.testing.assert_allclose(merged[0, places], tokens[0], atol=0.02)


def test_two_tokens_merge_into_one_target_by_size():
    tokens = torch.tensor([[[1.0, 0.1], [4, 0], [0, 1], [2, 1], [2, -2]]])
    sizes = torch.tensor([[1.0, 1, 1, 2, 1]])
    kept, dropped = torch.tensor([[0, 1, 2]]), torch.tensor([[3, 4]])
    joined = _likest(_rows(tokens, kept), _rows(tokens, dropped), prefix_tokens=1)
    merged, new_sizes = merge_tokens(tokens, sizes, kept, dropped, joined)
    mean_length = (4 + 2 * 5**0.5 + 8**0.5) / 4
    np.testing.assert_allclose(merged[0], [[1, 0.1], [mean_length, 0], [0, 1]], atol=1e-6)
    assert new_sizes.tolist() == [[1, 4, 1]]


def test_merging_exact_copies_changes_no_logit(images, tmp_path):
    source = timm_vit()
    source.pos_embed.zero_()
    torch.manual_seed(0)
    flat = torch.randn(3, 3, 1, 1).expand(3, 3, 32, 32).contiguous()
    model = from_timm.convert(source, "tiny")
    model = compressed(model, images, {"reduce_tokens": {"keep": [9, 4, 1, 1]}})
    torch.testing.assert_close(model.network(flat), source(flat), rtol=0, atol=1e-4)
    torch.testing.assert_close(exported(model, tmp_path)(flat), source(flat), rtol=0, atol=1e-4)


@pytest.mark.parametrize("method", ["merge", "prune"])
@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"])
def test_the_graph_matches_pytorch_without_a_scatter(name, method, images, unseen, tmp_path):
    # From 12 tokens to 4, at least two must merge into one target.
    step = {"reduce_tokens": {"method": method, "keep": [12, 4, 2, 2]}}
    model = compressed(from_timm.convert(timm_vit(name), name), images, step)
    found = exported(model, tmp_path)(unseen)
    torch.testing.assert_close(found, model.network(unseen), rtol=0, atol=1e-3)
    assert (found - timm_vit(name)(unseen)).abs().max() > 1e-2
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert {node.domain for node in nodes} == {""}
    assert not [node for node in nodes if node.op_type.startswith(("Scatter", "Loop", "NonZero"))]


def test_the_last_block_computes_only_the_class_token(vit, tmp_path):
    exported(vit, tmp_path)
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "model.onnx")).graph
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    assert shapes["layers.2.mlp/MatMul_1:0"][1].dim_value == 17
    assert shapes["layers.3.mlp/MatMul_1:0"][1].dim_value == 1


@given(
    depth=st.integers(2, 32),
    side=st.integers(1, 37),
    keep=st.floats(0.01, 1)
    | st.lists(st.floats(0.01, 1), min_size=1, max_size=40).map(lambda some: sorted(some)[::-1]),
)
def test_shares_give_any_model_falling_counts_that_end_as_asked(depth, side, keep):
    blocks = (BlockStructure(heads=1, head_width=8, mlp_width=8),) * depth
    model = ViTStructure(image_size=(side, side), patch_size=1, width=8, classes=2, blocks=blocks)
    counts = ReduceTokens(keep=keep).check(model).token_counts()
    last = keep[-1] if isinstance(keep, list) else keep
    assert counts == sorted(counts, reverse=True)
    assert counts[-1] == 1 + max(1, round(side**2 * last))
