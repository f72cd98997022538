import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import timm
import torch
from tiny import TARGET, compressed, error, exported, pixels_of, scrambled, timm_vit

import vitedge
from vitedge.data.folders import batches
from vitedge.deploy import onnx_file
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import Recipe
from vitedge.support.messages import InputError, VitedgeError
from vitedge.training.problem import Problem

PRUNED = [
    {"resize": {"size": [32, 24]}},
    {"drop_blocks": {"remove": [1]}},
    {"reduce_tokens": {"keep": 0.4}},
    {"prune_heads": {"ratio": 0.25}},
    {"prune_mlp": {"ratio": 0.25}},
]
STATIC, DYNAMIC = ({"quantize": {"mode": mode}} for mode in ("static", "dynamic"))


@pytest.fixture(scope="module")
def made(vit_folder, images, tmp_path_factory):
    model = compressed(load_model(vit_folder), images, *PRUNED, STATIC)
    folder = tmp_path_factory.mktemp("made") / "bundle"
    build_bundle(Problem(images, TARGET), model, Recipe("all"), folder)
    return model, folder


@pytest.fixture
def bundle(made, tmp_path):
    return shutil.copytree(made[1], tmp_path / "bundle")


@pytest.mark.slow
def test_a_new_process_reloads_it_with_identical_logits_and_exports_it(made, colours, tmp_path):
    model, folder = made
    pixels = pixels_of(model, colours / "val")
    np.save(tmp_path / "pixels.npy", pixels)
    program = (
        "import sys, numpy, torch, vitedge; from vitedge.models.loading import load_model;"
        "pixels = torch.from_numpy(numpy.load('pixels.npy'));"
        "numpy.save('logits.npy', load_model(sys.argv[1]).network(pixels));"
        "vitedge.export_model(sys.argv[1], 'again')"
    )
    subprocess.run([sys.executable, "-c", program, folder], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "logits.npy"), model.network(pixels))
    again = tmp_path / "again" / "bundle" / "model.onnx"
    assert again.read_bytes() == (folder / "model.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "steps"),
    [
        ("vit_folder", []),
        ("vit_folder", PRUNED),
        ("vit_folder", [STATIC]),
        ("vit_folder", [*PRUNED, STATIC]),
        ("vit_folder", [*PRUNED, DYNAMIC]),
        ("cnn_folder", []),
        ("cnn_folder", [STATIC]),
    ],
)
def test_batches_of_1_3_and_8_match_single_images(
    request, folder, steps, images, colours, tmp_path
):
    model = compressed(load_model(request.getfixturevalue(folder)), images, *steps)
    engine, pixels = exported(model, tmp_path), pixels_of(model, colours / "val")[::3]
    alone = torch.cat([engine(image[None]) for image in pixels])
    for size in (1, 3, 8):
        found = engine(pixels[:size])
        assert found.shape == (size, 3)
        assert torch.equal(found.argmax(1), alone[:size].argmax(1))
        if DYNAMIC not in steps:  # there, a batch shares one range
            torch.testing.assert_close(found, alone[:size], rtol=0, atol=1e-4)


def test_seven_images_at_batch_4_count_as_seven(vit, images):
    found = list(batches(images[:7], vit.card.preprocessing, 4, ""))
    assert [len(batch) for batch in found] == [4, 3]
    np.testing.assert_array_equal(found[1][2], vit.card.preprocessing.load(images[6].path))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_tiny_patch16_224", {"act_layer": "gelu_tanh", "img_size": (24, 44)}),
        ("vit_tiny_patch16_224", {"reg_tokens": 2}),
        ("vit_tiny_patch16_224", {"depth": 1}),
        ("deit_tiny_distilled_patch16_224", {}),
    ],
)
def test_the_float_file_matches_the_source_library(name, options, tmp_path):
    source = timm_vit(name, **options)
    model = from_timm.convert(source, name)
    pixels = torch.randn(3, 3, *model.card.preprocessing.size)
    assert error(exported(model, tmp_path)(pixels), source(pixels)) < 1e-4


def test_tensorflow_style_padding_moves_into_the_convolutions(tmp_path):
    source = scrambled(timm.create_model("test_efficientnet", pad_type="same"), spread=0.05)
    model = from_timm.convert(source, "same")
    pixels = torch.randn(3, 3, *model.card.preprocessing.size)
    torch.testing.assert_close(exported(model, tmp_path)(pixels), source(pixels))
    operators = {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    assert not operators & {"Pad", "Shape"}


def test_a_wrong_export_is_refused_and_leaves_nothing(vit, tmp_path, monkeypatch):
    other = from_timm.convert(timm_vit(depth=2), "other").network
    monkeypatch.setattr(onnx_file, "vit_graph", lambda *_, real=onnx_file.vit_graph: real(other))
    with pytest.raises(VitedgeError, match="answers differently in ONNX Runtime"):
        build_bundle(Problem([], TARGET), vit, Recipe("wrong"), tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


def test_rounding_noise_does_not_excuse_a_wrong_quantized_export(
    vit, images, tmp_path, monkeypatch
):
    model = compressed(vit, images, {"reduce_tokens": {"keep": 0.4}}, {"quantize": {}})
    other = from_timm.convert(timm_vit(depth=2), "other").network
    monkeypatch.setattr(onnx_file, "vit_graph", lambda *_, real=onnx_file.vit_graph: real(other))
    with pytest.raises(VitedgeError, match="answers differently in ONNX Runtime"):
        onnx_file.write_onnx(model, tmp_path / "model.onnx")


def test_the_script_runs_without_torch_vitedge_or_the_checkpoint(bundle, colours):
    shutil.rmtree(bundle / "checkpoint")
    blocked = ["torch", "vitedge", "onnx", "pydantic", "yaml", "scipy"]
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({blocked}));"
        "runpy.run_path('predict.py', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, "--json", colours / "val"]
    done = subprocess.run(command, cwd=bundle, capture_output=True, check=True)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    fields, found = (
        ("path", "index", "label", "score", "passed"),
        vitedge.predict(bundle, colours / "val"),
    )
    assert lines == [{name: getattr(each, name) for name in fields} for each in found]
    assert sum(f"/{line['label']}/" in line["path"] for line in lines) >= 27


def test_it_carries_no_code_for_measuring_on_a_device(bundle):
    folders = {path.name for path in (bundle / "vitedge_runtime").iterdir() if path.is_dir()}
    assert folders - {"__pycache__"} == {"backends", "inputs"}


def test_the_manifest_records_where_the_model_came_from(made, vit_folder):
    manifest = json.loads((made[1] / "manifest.json").read_text())
    assert manifest["labels"] == ["red", "green", "blue"]
    assert manifest["preprocessing"]["size"] == [32, 24]
    assert (manifest["source"]["name"], manifest["source"]["licence"]) == (vit_folder.name, "mit")
    assert [name for step in manifest["steps"] for name in step] == [
        name for step in [*PRUNED, STATIC] for name in step
    ]


@pytest.mark.parametrize("name", ["model.onnx", "manifest.json", "checkpoint/model.safetensors"])
def test_a_cut_file_is_refused_by_name(bundle, colours, name):
    (bundle / name).write_bytes((bundle / name).read_bytes()[:-9])
    with pytest.raises(InputError, match=name):
        vitedge.predict(bundle, colours)
        vitedge.inspect_model(bundle)


def test_a_later_format_asks_for_an_upgrade(bundle, colours):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        vitedge.predict(bundle, colours)
