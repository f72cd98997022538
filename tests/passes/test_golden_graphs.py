"""Where each scheme rounds, as text in `golden/`, so that a moved Q/DQ pair is a readable diff.

After a deliberate change, run this with UPDATE_GOLDEN=1, and read the diff before you commit it.
"""

import os
from pathlib import Path

import onnx
import pytest
from tiny import compressed, timm_vit

from vitedge.deploy.onnx_file import write_graph
from vitedge.deploy.targets import find_target
from vitedge.models.graphs.files import read_graph
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model

ROUNDING = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits"}


def quantize(**settings):
    """With no choice that depends on the calibration images."""
    return {"quantize": {"smoothing": False, "float_layers": [], "mode": "auto"} | settings}


CASES = {
    "vit-onnxruntime-dynamic": ("onnxruntime", quantize()),
    "vit-onnxruntime-static": ("onnxruntime", quantize(mode="static", float_layers=["head"])),
    "vit-onnxruntime-int4": ("onnxruntime", quantize(weights="int4")),
    "vit-onnxruntime-weights-only": ("onnxruntime", {"quantize_weights": {"method": "rtn"}}),
    "vit-openvino": ("openvino", quantize()),
    "vit-tensorrt-10": ("tensorrt@10.3", quantize()),
    "vit-tensorrt-8": ("tensorrt@8.5", quantize()),
    "vit-tensorrt-fp8": ("tensorrt@10.3", quantize(weights="fp8", activations="fp8")),
    "cnn-onnxruntime": ("onnxruntime", quantize()),
    "cnn-onnxruntime-float-layer": ("onnxruntime", quantize(float_layers=["blocks.1.0.conv_exp"])),
    "cnn-openvino": ("openvino", quantize()),
    "cnn-tensorrt-10": ("tensorrt@10.3", quantize()),
}


def outline(graph):
    """Each node that rounds, or reads what was rounded, with where its inputs come from."""
    sources = {
        each.name: f"{onnx.TensorProto.DataType.Name(each.data_type).lower()}{list(each.dims)}"
        for each in graph.initializer
    }
    lines, rounded = [], set()
    for node in graph.node:
        source = sources.get(node.input[0], node.op_type) if node.op_type == "Identity" else None
        if node.op_type in ROUNDING or rounded.intersection(node.input):
            inputs = ", ".join(sources.get(name, name) for name in node.input)
            lines.append(f"%{len(lines)} = {node.op_type}({inputs})\n")
            source = f"%{len(lines) - 1}"
        sources |= dict.fromkeys(node.output, source or node.op_type)
        rounded.update(node.output if node.op_type.endswith("uantizeLinear") else ())
    return "".join(lines)


@pytest.mark.parametrize("name", CASES)
def test_the_graph_is_the_golden_one(name, cnn_folder, images, tmp_path):
    target, step = find_target(CASES[name][0]), CASES[name][1]
    model = load_model(cnn_folder) if "cnn" in name else from_timm.convert(timm_vit(depth=2), "vit")
    model = compressed(model, images, step, calibration={"images": 4}, target=target)
    write_graph(model, tmp_path / "model.onnx", target.rules)
    found = outline(read_graph(tmp_path / "model.onnx").graph)
    golden = Path(__file__).with_name("golden") / f"{name}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(found)
    assert found == golden.read_text()
