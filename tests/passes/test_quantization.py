import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from tiny import compressed, error, exported, pixels_of, timm_vit
from torch import nn

from vitedge.deploy.graph import Graph, write_linear
from vitedge.deploy.graph_checks import INTEGER_KERNELS, optimised_operators
from vitedge.deploy.targets import find_target
from vitedge.models.graphs.files import read_graph
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.models.quantization import CPU_SCHEME, LayerQuantization, QuantLinear, Scheme
from vitedge.support.messages import VitedgeError

MODES = ["static", "dynamic"]
LAYERS = 1 + 4 * 6 + 1


def quantize(**settings):
    return {"quantize": {"float_layers": []} | settings}


def with_outlier_channels():
    """The same function, with LayerNorm outputs as uneven as those of a trained ViT."""
    model = from_timm.convert(timm_vit(), "tiny")
    for block in model.network.blocks[:-1]:  # the last MLP sees too few rows to be smoothed
        block.norm2.weight[:2] *= 60
        block.norm2.bias[:2] *= 60
        block.fc1.weight[:, :2] /= 60
    return model


@pytest.mark.parametrize("mode", MODES)
def test_every_layer_runs_on_an_integer_kernel_and_stays_close(vit, images, unseen, mode, tmp_path):
    model = compressed(vit, images, quantize(mode=mode))
    found = exported(model, tmp_path)(unseen)
    operators = optimised_operators(tmp_path / "model.onnx")
    # In all but the last block, dynamic ranges join the query, key and value into one product.
    joined = 2 * (len(model.vit.blocks) - 1) * (mode == "dynamic")
    assert sum(operators[name] for name in INTEGER_KERNELS) == LAYERS - joined
    assert operators["DequantizeLinear"] == 0
    assert 0 < error(found, timm_vit()(unseen)) < 0.06
    assert error(found, model.network(unseen)) < 0.03


@pytest.mark.parametrize("mode", MODES)
def test_the_residual_stream_layernorm_and_softmax_stay_in_float(vit, images, mode, tmp_path):
    exported(compressed(vit, images, quantize(mode=mode)), tmp_path)
    nodes = read_graph(tmp_path / "model.onnx").graph.node
    makers = {output: node for node in nodes for output in node.output}
    streams = {node.input[0] for node in nodes if node.op_type == "LayerNormalization"}
    rounded = {node.input[0] for node in nodes if node.op_type.endswith("QuantizeLinear")}
    assert len(streams) == 9 and rounded and not streams & rounded
    for node in nodes:
        if any(name in makers and "uantizeLinear" in makers[name].op_type for name in node.input):
            is_scale = node.op_type == "Mul" and node.input[0].endswith(":1")
            assert is_scale or node.op_type in ("DequantizeLinear", "MatMul", "MatMulInteger")


@pytest.mark.parametrize("folder", ["vit_folder", "cnn_folder"])
def test_no_pair_of_products_can_overflow_16_bits(request, folder, images, tmp_path):
    """A depthwise kernel adds no pairs, as `test_traced_quantization.py` shows."""
    exported(compressed(load_model(request.getfixturevalue(folder)), images, quantize()), tmp_path)
    tensors = map(numpy_helper.to_array, read_graph(tmp_path / "model.onnx").graph.initializer)
    paired = (each for each in tensors if each.ndim < 4 or each.shape[1] > 1)
    largest = max(np.abs(each.astype(int)).max() for each in paired if each.dtype == np.int8)
    assert 63 <= largest <= (2**15 - 1) / (2 * 255)


def largest_sum(scheme, mode, tmp_path, runner=()):
    """64 inputs of 255 times weights of 127, through our layer and ONNX Runtime."""
    source = nn.Linear(64, 1).requires_grad_(False)
    source.weight.fill_(127), source.bias.zero_()
    layer = QuantLinear(source, LayerQuantization(scheme=scheme, mode=mode))
    layer.weight_scale = scheme.weight_scale(source.weight)
    graph = Graph()
    rows = graph.op("Reshape", "pixels", [0, 3, 64])
    graph.op("Reshape", write_linear(graph, layer, rows), [0, 3])
    onnx.save(graph.finish((8, 8), 3), tmp_path / "sum.onnx")
    program = (
        "import sys, numpy;"
        "from vitedge.runtime.backends.onnxruntime_backend import CpuSession;"
        "print(CpuSession(sys.argv[1], 1)(numpy.full((1, 3, 8, 8), 255, 'f'))[0, 0])"
    )
    command = [*runner, sys.executable, "-c", program, tmp_path / "sum.onnx"]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.mark.parametrize("mode", MODES)
def test_the_largest_sum_is_exact_on_this_cpu(mode, tmp_path):
    assert largest_sum(CPU_SCHEME, mode, tmp_path) == 2_072_640


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_the_largest_sum_is_exact_without_vnni(mode, tmp_path, without_vnni):
    assert largest_sum(CPU_SCHEME, mode, tmp_path, without_vnni) == 2_072_640


@pytest.mark.slow
def test_full_range_weights_would_clip_without_vnni(tmp_path, without_vnni):
    assert largest_sum(Scheme("full", 127), "static", tmp_path, without_vnni) == 1_048_544


@pytest.mark.parametrize("mode", MODES)
def test_smoothing_rescues_outlier_channels(images, unseen, mode):
    def error_with(smoothing):
        step = quantize(mode=mode, smoothing=smoothing)
        model = compressed(with_outlier_channels(), images, step)
        return error(model.network(unseen), timm_vit()(unseen))

    assert error_with(True) < 0.06 < error_with(False) / 3


def test_bias_correction_cancels_the_mean_error(vit, images, colours, unseen):
    # Rounding noise differs between CPUs, and takes many images to average out.
    pixels = torch.cat([unseen, pixels_of(vit, colours / "train")])

    def mean_error(correct):
        model = from_timm.convert(timm_vit(), "tiny")
        model = compressed(model, images, quantize(bias_correction=correct, smoothing=False))
        return (model.network(pixels) - timm_vit()(pixels)).mean(0).norm()

    assert mean_error(True) < 0.7 * mean_error(False)


def test_the_sensitive_layer_and_no_other_stays_in_float(vit, images, unseen):
    block = vit.network.blocks[1]
    block.norm2.weight[0] *= 3000
    block.fc1.weight[:, 0] /= 3000
    model = compressed(vit, images, {"quantize": {"smoothing": False, "float_above": 1e-4}})
    assert model.card.steps[0]["quantize"]["float_layers"] == ["layers.1.fc1"]
    assert error(model.network(unseen), timm_vit()(unseen)) < 0.06


def test_the_calibration_file_chooses_the_ranges(images):
    def step_sizes(calibration):
        model = from_timm.convert(timm_vit(), "tiny")
        network = compressed(model, images, quantize(), calibration=calibration).network
        return torch.stack([layer.input_scale for _, layer in network.linears()])

    widest = step_sizes("minmax")
    for calibration in ("default", {"range": "percentile", "percentile": 99.9}):
        found = step_sizes(calibration)
        assert (found <= widest * 1.0001).all() and (found < widest * 0.95).any()


def test_auto_is_dynamic_for_a_vit_and_static_for_a_cnn(vit, cnn_folder, images):
    for model, mode in ((vit, "dynamic"), (load_model(cnn_folder), "static")):
        model = compressed(model, images, quantize(mode="auto"))
        assert model.card.steps[0]["quantize"]["mode"] == mode


def test_a_file_whose_int8_would_run_in_float_is_refused(tmp_path):
    graph = Graph()
    weight = graph.op("DequantizeLinear", np.ones((3, 2, 2), np.int8), 1.0)
    graph.op("Flatten", graph.op("Mul", "pixels", weight))
    onnx.save(graph.finish((2, 2), 12), tmp_path / "model.onnx")
    with pytest.raises(VitedgeError, match="only 0 of the 1 quantized layers"):
        find_target("onnxruntime").check_graph(tmp_path / "model.onnx")


def test_an_images_answer_does_not_depend_on_the_rest_of_its_batch(vit, images, unseen, tmp_path):
    steps = {"reduce_tokens": {"keep": 0.4}}, {"quantize": {"mode": "dynamic"}}
    run = exported(compressed(vit, images, *steps), tmp_path)
    batch = torch.cat([unseen[:3], 50 * unseen[3:4]])
    assert torch.equal(run(batch), torch.cat([run(image[None]) for image in batch]))
