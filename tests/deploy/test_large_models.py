"""Models past the 2 GiB of one ONNX file. The limit is lowered, so that a tiny one passes it."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import timm
import torch

import vitedge
from vitedge.models.importers import from_timm


@pytest.fixture
def low_limit(monkeypatch):
    for module in ("models.graphs.files", "models.wrapped"):
        monkeypatch.setattr(f"vitedge.{module}.MAX_FILE_BYTES", 10_000)


def scores(bundle, colours, **options):
    return [each.score for each in vitedge.predict(bundle, colours / "val", **options)]


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("onnxruntime", None),
        ("onnxruntime", "int8"),
        ("openvino", None),
        ("jetson-orin-nano", None),
    ],
)
def test_weights_beside_the_graph_give_the_same_answers(
    vit_folder, colours, tmp_path, request, target, precision
):
    options = {"target": target, "precision": precision}
    whole = vitedge.export_model(vit_folder, tmp_path / "whole", **options).variants[0]
    request.getfixturevalue("low_limit")
    split = vitedge.export_model(vit_folder, tmp_path / "split", **options).variants[0]
    graph = tmp_path / "split/bundle/model.onnx"
    [weights] = graph.parent.glob("*.weights")
    onnx.checker.check_model(graph)
    assert weights.stat().st_size > graph.stat().st_size / 2
    assert split.size_mb == pytest.approx(whole.size_mb, rel=0.05)
    np.testing.assert_allclose(
        *(scores(tmp_path / run, colours) for run in ("split", "whole")), 1e-5
    )


def test_the_weights_are_checked_and_travel_to_a_device(
    vit_folder, colours, tmp_path, low_limit, board
):
    vitedge.export_model(vit_folder, tmp_path)
    here = scores(tmp_path, colours)
    np.testing.assert_allclose(scores(tmp_path, colours, device="board"), here, atol=1e-4)
    script = [sys.executable, tmp_path / "bundle/predict.py", "--json", colours / "val"]
    lines = subprocess.run(script, capture_output=True, check=True).stdout.splitlines()
    assert [json.loads(line)["score"] for line in lines] == pytest.approx(here, abs=1e-5)
    [weights] = tmp_path.glob("bundle/*.weights")
    weights.write_bytes(weights.read_bytes()[::-1])
    for load in (vitedge.Predictor, lambda bundle: scores(bundle, colours)):
        with pytest.raises(vitedge.InputError, match=r"\.weights does not match"):
            load(tmp_path)


def test_another_architecture_of_that_size_is_refused_before_any_work(
    cnn_folder, tmp_path, low_limit
):
    with pytest.raises(vitedge.InputError, match="only a plain ViT"):
        vitedge.export_model(cnn_folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("vit_tiny_patch16_384", 577),
        ("vit_small_patch8_224", 785),
        ("vit_base_patch32_384", 145),
        ("vit_large_patch16_224", 197),
        ("vit_huge_patch14_clip_224", 257),
    ],
)
def test_every_size_and_patch_keeps_its_shape(name, tokens):
    with torch.device("meta"):
        source = timm.create_model(name, num_classes=1000)
        assert from_timm.is_plain_vit(source)
        ours = from_timm.copy_vit(source)
    weights = [sum(p.numel() for p in each.parameters()) for each in (ours, source)]
    # CLIP's patch filters have no bias, and ours then get zeros.
    assert weights[0] - weights[1] == ours.structure.width * ours.structure.has_embed_norm
    assert ours.structure.token_counts()[0] == tokens
