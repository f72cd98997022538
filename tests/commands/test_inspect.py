import json
import shutil

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from tiny import compressed, pixels_of, timm_vit

import vitedge
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.models.network import ViTStructure
from vitedge.pipeline.inspection import (
    BlockAttention,
    attention_distance,
    block_attentions,
    extend_rollout,
    filter_components,
    find_outliers,
    head_importances,
    patch_shares,
    position_similarity,
)
from vitedge.tasks.classes import Classes

VIT_B = ViTStructure(image_size=(224, 224), patch_size=16, width=768, classes=1, blocks=())


def test_attention_distance_has_its_known_values():
    holds = torch.eye(197)[None]
    scores = torch.stack([1e4 * torch.eye(197), torch.zeros(197, 197)])[None]
    scores[..., 0] = 50  # the class token counts for nothing, however much it draws
    identity, uniform = attention_distance(BlockAttention(scores, holds, holds), VIT_B)[0]
    assert identity == 0 and uniform == pytest.approx(116.5, abs=0.05)


def test_merging_does_not_move_the_distance_of_uniform_attention():
    owners = (
        torch.cat([torch.zeros(1), 1 + torch.arange(196) ** 2 % 11])
        .long()
        .unique(return_inverse=True)[1]
    )
    holds = torch.nn.functional.one_hot(owners).T.float()[None]
    scores = holds.sum(2).log().expand(1, 1, holds.shape[1], -1)
    assert attention_distance(BlockAttention(scores, holds, holds), VIT_B) == pytest.approx(
        116.5, abs=0.05
    )


def test_distance_and_rollout_follow_from_timms_own_attention(unseen):
    module, weights, pixels = timm_vit(), [], unseen[:3]
    network = from_timm.convert(timm_vit(), "tiny").network
    for block in module.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, out: weights.append(out.numpy()))
    module(pixels)
    places = [(8 * row, 8 * column) for row in range(4) for column in range(4)]
    flow, expected = None, np.eye(17)
    for look, theirs in zip(block_attentions(network, pixels), weights, strict=True):
        among = theirs[:, :, 1:, 1:] / theirs[:, :, 1:, 1:].sum(3, keepdims=True)
        distance = (among * cdist(places, places)).sum(3).mean(2)
        np.testing.assert_allclose(attention_distance(look, network.structure), distance, 1e-4)
        flow, expected = extend_rollout(flow, look), (theirs.mean(1) + np.eye(17)) / 2 @ expected
    shares = expected[:, 0, 1:] / expected[:, 0, 1:].sum(1, keepdims=True)
    np.testing.assert_allclose(patch_shares(flow, network.structure).flatten(1), shares, 1e-4)


@pytest.mark.parametrize("method", ["merge", "prune"])
def test_rollout_loses_nothing_where_tokens_go(vit, images, unseen, method):
    network = compressed(vit, images, {"reduce_tokens": {"keep": 0.3, "method": method}}).network
    flow = None
    for look in block_attentions(network, unseen[:2]):
        flow = extend_rollout(flow, look)
        torch.testing.assert_close(flow.sum(2), torch.ones(flow.shape[:2]))
    assert flow.shape[1] < flow.shape[2] == 17


def test_head_importance_follows_what_fading_a_head_really_does(vit, unseen):
    network, fade = vit.network.double(), 0.01
    found = head_importances(vit, [unseen.double().repeat(20, 1, 1, 1)])
    before = network(unseen.double())
    for block, head in ((0, 0), (2, 3)):
        columns = network.blocks[block].proj.weight[:, 8 * head : 8 * head + 8]
        columns *= 1 - fade
        moved = float(Classes().divergence(before, network(unseen.double())).mean())
        columns /= 1 - fade
        assert found[block][head] == pytest.approx(moved / fade**2, rel=0.25)


def test_embeddings_match_scikit_learn_and_scipy(vit):
    network = vit.network
    components, shares = filter_components(network)
    theirs = PCA(28).fit(network.embed.weight.double())
    np.testing.assert_allclose(shares, theirs.explained_variance_ratio_, 1e-3)
    assert abs(components[0].flatten().numpy() @ theirs.components_[0]) == pytest.approx(1, 1e-3)
    cosines = [np.ravel(each.cosines) for each in position_similarity(network)]
    expected = 1 - cdist(network.positions, network.positions, "cosine")
    np.testing.assert_allclose(cosines, expected, atol=1e-3)


def test_a_planted_outlier_is_found(vit, unseen):
    vit.network.blocks[2].norm2.bias[5] = 500
    worst = max(
        find_outliers(vit.network, unseen.split(7)),
        key=lambda each: each.channels and each.layer.endswith("fc1"),
    )
    assert (worst.layer, worst.channel, worst.channels) == ("layers.2.fc1", 5, 1)
    assert worst.peak == pytest.approx(500, abs=5) and worst.ratio == pytest.approx(32**0.5, 0.02)


@pytest.mark.slow
def test_the_command_looks_inside_a_compressed_model(run, made_for, colours, tmp_path):
    bundle = made_for("onnxruntime", "int8")
    done = run("inspect", bundle, "--data", colours, "--out", tmp_path, "--limit", 9, "--json")
    found = json.loads(done.out)
    assert done.code == 0 and found == json.loads((tmp_path / "inspection.json").read_text())
    heads = [block["heads"] for block in found["blocks"]]
    assert sum(heads) == 12 and found["images"] == 9
    for name in ("attention_distance_px", "head_importance"):
        assert list(map(len, found[name])) == heads
    outside = 16 * 192 * 32 + 32 * 3
    in_blocks = sum(block["gmacs"] for block in found["blocks"])
    assert in_blocks == pytest.approx(found["gmacs_exported"] - outside / 1e9)
    assert all((colours / "train" / each["file"]).exists() for each in found["rollouts"])
    assert (tmp_path / "inspection.private.html").read_text("utf-8").count("image/jpeg") == 16
    assert "image/jpeg" not in (tmp_path / "inspection.html").read_text("utf-8")

    done = run("inspect", bundle, "--data", colours, "--out", tmp_path, "--no-images")
    assert "worst outliers" in done.said and max(map(len, done.out.splitlines()[:-1])) <= 80
    for file in tmp_path.glob("inspection.*"):
        assert "image/jpeg" not in (text := file.read_text("utf-8")) and ".png" not in text


def test_a_cnn_and_a_model_without_images_get_what_there_is(
    cnn_folder, vit_folder, colours, tmp_path
):
    cnn = vitedge.inspect_model(cnn_folder, data=colours / "val", out=tmp_path / "cnn")
    pixels = pixels_of(load_model(cnn_folder), colours / "val")
    assert cnn.outliers[0].peak == float(pixels.abs().max()) and not cnn.rollouts
    bare = vitedge.inspect_model(vit_folder, out=tmp_path / "vit")
    assert bare.filter_variance and not bare.outliers
    assert "--data DIR" in (tmp_path / "vit" / "inspection.html").read_text("utf-8")


def test_bad_input_is_named_and_nothing_is_written(run, vit_folder, colours, tmp_path):
    damaged = shutil.copytree(colours / "val", tmp_path / "damaged")
    (damaged / "red" / "3.png").write_bytes(b"torn")
    for more, cause in [
        (["--data", "nowhere"], "--data nowhere does not exist"),
        (["--data", damaged], "3.png"),
        (["--limit", 0], "--limit is 0"),
        (["--out", __file__], "is a file"),
    ]:
        done = run("inspect", vit_folder, "--out", tmp_path / "out", *more)
        assert done.code == 2 and cause in done.err and not (tmp_path / "out").exists()
