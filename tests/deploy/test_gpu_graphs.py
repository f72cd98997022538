"""The graphs for TensorRT: their form, their values, and real builds by TensorRT-RTX."""

import importlib.util
import json
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from tiny import compressed, error, pixels_of, scrambled, timm_vit

import vitedge
from vitedge.deploy.artifact import open_artifact
from vitedge.deploy.graph import Graph
from vitedge.deploy.lowering import element_types, lower, to_half
from vitedge.deploy.onnx_file import write_onnx
from vitedge.deploy.presets import GraphRules
from vitedge.deploy.targets import find_target
from vitedge.models.graphs.files import attributes
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.models.quantization import GPU_SCHEMES
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.support.messages import VitedgeError

FORMS = [
    ("jetson-nano", "fp16"),
    ("jetson-xavier-nx", "fp16"),
    ("jetson-xavier-nx", "int8"),
    ("jetson-orin-nx@8.6", "int8"),
    ("jetson-orin-nano", "fp32"),
    ("jetson-orin-nano", "fp16"),
    ("jetson-orin-nano", "int8"),
    ("jetson-thor", "fp8"),
]
# Our own builder, on the real library. With no GPU it builds, but cannot load what it built.
BUILD_WITH_RTX = """
import json, sys, tensorrt_rtx_bindings
sys.modules["tensorrt"] = tensorrt_rtx_bindings
from vitedge.runtime.backends.tensorrt_build import build
build(json.loads(sys.argv[1]))
"""


def graph_of(bundle):
    return onnx.load(bundle / "model.onnx")


def build_with_rtx(file, size, folder):
    """The engine's size in bytes, and the log."""
    if not importlib.util.find_spec("tensorrt_rtx_bindings"):
        pytest.skip("needs the TensorRT-RTX wheels")
    job = {"onnx": str(file), "folder": str(folder), "timing_cache": str(folder / "timings")}
    job |= {"shape": [1, 3, *size], "workspace_mib": 1024, "weakly_typed": True}
    job |= {"allow": [], "float32_layers": []}
    command = [sys.executable, "-c", BUILD_WITH_RTX, json.dumps(job)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    plan = folder / "model.plan"
    return plan.stat().st_size if plan.exists() else 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS, ids="-".join)
def test_each_form_is_valid_and_answers_as_its_checkpoint_does(form, made_for, colours):
    bundle = made_for(*form)
    onnx.checker.check_model(graph_of(bundle), full_check=True)
    model = load_model(bundle)
    pixels = pixels_of(model, colours / "val")
    found = torch.from_numpy(CpuSession(bundle / "model.onnx", for_gpu=True)(pixels.numpy()))
    assert error(found, model.network(pixels)) < {"fp32": 1e-4, "fp16": 0.01}.get(form[1], 0.05)
    assert vitedge.evaluate(bundle, colours).top1 >= 90


@pytest.mark.slow
def test_tensorrt_builds_a_detector(detector, tmp_path):
    vitedge.export_model(detector, tmp_path / "out", target="jetson-orin-nano")
    size, log = build_with_rtx(tmp_path / "out/bundle/model.onnx", (40, 40), tmp_path)
    assert size, log


@pytest.mark.slow
@pytest.mark.parametrize("method", ["merge", "windows"])
def test_tensorrt_builds_a_segmenter_that_unmerges(segmenter, scenes, method, tmp_path):
    passes = [{"reduce_tokens": {"keep": 0.7, "method": method}}, "quantize"]
    (recipe := tmp_path / "r.yaml").write_text(json.dumps({"passes": passes}))
    options = {"target": "jetson-orin-nano", "baselines": ["none"], "analysis": False}
    vitedge.compress(segmenter, scenes, tmp_path / "out", recipe=recipe, **options)
    size, log = build_with_rtx(tmp_path / "out/bundle/model.onnx", (48, 64), tmp_path)
    assert size, log


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS, ids="-".join)
def test_tensorrt_builds_each_form(form, made_for, tmp_path):
    size, log = build_with_rtx(made_for(*form) / "model.onnx", (32, 32), tmp_path)
    assert size > 10_000, log


def test_tensorrt_refuses_the_cpus_int8(made_for, tmp_path):
    size, log = build_with_rtx(made_for("onnxruntime", "int8") / "model.onnx", (32, 32), tmp_path)
    assert size == 0 and "[E]" in log and "zero" in log.lower()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["jetson-orin-nano", "jetson-xavier-nx"])
def test_a_cnn_in_int8_keeps_its_answers_and_builds(target, cnn_folder, colours, tmp_path):
    vitedge.export_model(
        cnn_folder, tmp_path, target=target, precision="int8", calibration=colours / "train"
    )
    model, file = load_model(cnn_folder), tmp_path / "bundle" / "model.onnx"
    pixels = pixels_of(model, colours / "val")
    found = torch.from_numpy(CpuSession(file, for_gpu=True)(pixels.numpy()))
    assert 0 < error(found, model.network(pixels)) < 0.2
    size, log = build_with_rtx(file, (32, 32), tmp_path)
    assert size > 10_000, log


@pytest.mark.slow
@pytest.mark.parametrize("target", ["jetson-nano", "jetson-xavier-nx", "jetson-orin-nano"])
@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "test_convnext2", "test_vit3"])
def test_other_architectures_take_each_form(name, target, tmp_path):
    torch.manual_seed(0)
    source = scrambled(timm.create_model(name, num_classes=5, exportable=True), spread=0.02)
    model, where = from_timm.convert(source, name), find_target(target)
    written = write_onnx(model, tmp_path / "model.onnx", rules=where.rules)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert where.check_graph(tmp_path / "model.onnx")["linted_nodes"] > 20
    pixels = torch.randn(2, 3, *model.card.preprocessing.size)
    np.testing.assert_allclose(written.engine(pixels.numpy()), source(pixels), atol=0.02)


@pytest.mark.parametrize("target", ["jetson-orin-nano", "jetson-xavier-nx"])
def test_int8_is_signed_and_symmetric_with_float_biases(target, made_for):
    model = graph_of(made_for(target, "int8"))
    constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    pairs = [node for node in model.graph.node if node.op_type.endswith("uantizeLinear")]
    assert len(pairs) > 40 and {node.domain for node in model.graph.node} == {""}
    for node in pairs:
        assert constants[node.input[2]].dtype == np.int8 and not constants[node.input[2]].any()
    assert not any(values.dtype == np.int32 for values in constants.values())
    stored = [
        values for values in constants.values() if values.dtype == np.int8 and values.ndim > 1
    ]
    assert bool(stored) == (target == "jetson-orin-nano")


def test_one_checkpoint_gives_the_same_codes_to_old_and_new_versions(made_for, tmp_path):
    new = made_for("jetson-orin-nano", "int8")
    vitedge.export_model(new, tmp_path, target="jetson-orin-nano@8.5")
    old = graph_of(tmp_path / "bundle")
    values = {each.name: numpy_helper.to_array(each) for each in old.graph.initializer}
    weights = [n for n in old.graph.node if n.op_type == "QuantizeLinear" and n.input[0] in values]
    found = [np.rint(values[n.input[0]] / values[n.input[1]]).astype(np.int8) for n in weights]
    stored = [numpy_helper.to_array(each) for each in graph_of(new).graph.initializer]
    expected = [each for each in stored if each.dtype == np.int8 and each.ndim == 2]
    assert sorted(map(bytes, found)) == sorted(map(bytes, expected)) and found


def test_deit_in_fp16_has_25_layer_norms_with_float32_statistics(tmp_path):
    model = from_timm.convert(timm_vit("deit_tiny_patch16_224", depth=12), "deit")
    write_onnx(model, tmp_path / "model.onnx", rules=find_target("tensorrt").rules)
    graph = graph_of(tmp_path)
    norms = [node for node in graph.graph.node if node.op_type == "LayerNormalization"]
    assert len(norms) == 25
    usual = onnx.defs.get_schema("LayerNormalization").attributes["stash_type"].default_value.i
    assert {attributes(node).get("stash_type", usual) for node in norms} == {TensorProto.FLOAT}
    types = element_types(graph)
    assert {types[node.input[0]] for node in norms} == {TensorProto.FLOAT16}
    assert types["pixels"] == types["logits"] == TensorProto.FLOAT


def test_tensorrt_8_5_gets_layer_norms_spelled_out_and_pinned(made_for):
    bundle = made_for("jetson-xavier-nx", "fp16")
    nodes = graph_of(bundle).graph.node
    counts = Counter(node.op_type for node in nodes)
    assert (counts["LayerNormalization"], counts["Pow"]) == (0, 9)
    pinned = open_artifact(bundle).manifest.deployment.float32_layers
    assert {node.name for node in nodes if node.op_type in ("Pow", "Sqrt")} <= set(pinned)
    assert not any(set(name) & set(":, ") for name in pinned)


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_spelled_out_norm_survives_1400_in_true_half_precision():
    """ONNX's reference evaluator really computes in half, which ONNX Runtime's CPU does not."""
    pixels = np.random.default_rng(0).normal(0, 1, (1, 3, 4, 4)).astype(np.float32)
    pixels[0, 0, 0, 0] = 1400
    expected = torch.nn.functional.layer_norm(torch.from_numpy(pixels).flatten(1), [48]).numpy()

    def in_half(protected):
        graph = Graph()
        graph.op("LayerNormalization", graph.op("Flatten", "pixels"), np.ones(48, np.float32))
        model = graph.finish((4, 4), 48)
        lower(model, GraphRules(for_gpu=True, layer_norm=False))
        for node in [] if protected else model.graph.node:
            node.doc_string = ""
        to_half(model)
        return ReferenceEvaluator(model).run(None, {"pixels": pixels})[0]

    np.testing.assert_allclose(in_half(protected=True), expected, atol=0.01)
    assert np.abs(in_half(protected=False) - expected).max() > 5


@pytest.fixture
def with_outliers(vit, images):
    vit.network.positions[3, 5] = 1400
    return compressed(vit, images, {"reduce_tokens": {"keep": 0.4}})


def test_tokens_near_1400_merge_rightly_in_true_half_precision(with_outliers, unseen, tmp_path):
    write_onnx(with_outliers, tmp_path / "model.onnx", rules=find_target("tensorrt").rules)
    graph = graph_of(tmp_path)
    types = element_types(graph)
    products = [
        n for n in graph.graph.node if ".tokens/" in n.name and n.op_type in ("Mul", "MatMul")
    ]
    assert {types[node.output[0]] for node in products} == {TensorProto.FLOAT}
    expected = with_outliers.network(unseen)
    found = with_outliers.network.half()(unseen.half()).float()
    assert (found - expected).abs().amax(1).median() < 0.02


def test_large_products_of_merging_tokens_are_no_reason_to_refuse(vit, images, tmp_path):
    """Each token times any other is near a million, as in a pretrained ViT-Tiny."""
    vit.network.positions[:, 5] = 1000
    merging = compressed(vit, images, {"reduce_tokens": {"keep": 0.4}})
    write_onnx(merging, tmp_path / "model.onnx", rules=find_target("tensorrt").rules)
    assert TensorProto.FLOAT16 in element_types(graph_of(tmp_path)).values()


def test_a_model_that_overflows_fp16_is_refused_by_layer(vit, tmp_path):
    vit.network.layers[1].fc2.bias[0] = 1e5
    with pytest.raises(VitedgeError, match=r"cannot run in FP16: at layers.1.fc2 .*fp32"):
        write_onnx(vit, tmp_path / "model.onnx", rules=find_target("tensorrt").rules)


@given(seed=st.integers(0, 99), reach=st.floats(1e-3, 2e3), kind=st.sampled_from(["int8", "fp8"]))
def test_the_quantizer_rounds_as_onnx_does(seed, reach, kind):
    values = torch.randn(1, 3, 4, 4, generator=torch.Generator().manual_seed(seed)) * reach
    scheme = GPU_SCHEMES[kind]
    scale, zero = scheme.activation_grid(torch.tensor(-reach / 2), torch.tensor(reach))
    assert zero == 0 and scale == scale.half()
    code_type = TensorProto.INT8 if kind == "int8" else TensorProto.FLOAT8E4M3FN
    grid = scale, np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(code_type))
    graph = Graph()
    codes = graph.op("QuantizeLinear", graph.op("Flatten", "pixels"), *grid)
    graph.op("DequantizeLinear", codes, *grid)
    model = graph.finish((4, 4), 48)
    lower(model, GraphRules(for_gpu=True, opset=19))
    expected = CpuSession(model.SerializeToString(), for_gpu=True)(values.numpy())
    np.testing.assert_array_equal(scheme.round_activation(values, scale, zero).flatten(1), expected)


@pytest.mark.slow
def test_full_range_weights_score_rightly_without_vnni(made_for, without_vnni):
    script = made_for("jetson-xavier-nx", "int8") / "predict.py"
    command = [*without_vnni, sys.executable, "-B", script, "--self-test", "--json"]
    done = subprocess.run([*command, "--engine", "onnxruntime"], capture_output=True, check=True)
    assert json.loads(done.stdout)["logit_distance"] < 0.02


@pytest.mark.slow
def test_the_compilers_of_the_torch_targets_take_the_model_whole(with_outliers, unseen):
    network, pixels = with_outliers.network, unseen[:2]
    compiled = torch.compile(network, backend="eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(compiled(pixels), network(pixels))
    torch.testing.assert_close(
        torch.export.export(network, (pixels,)).module()(pixels), network(pixels)
    )
