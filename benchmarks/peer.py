"""The peer: PyTorch's own export of the source model, then ONNX Runtime's `quantize_dynamic`."""

import logging
import warnings
from pathlib import Path

import vitedge.runtime  # noqa: F401  (switches ONNX Runtime's telemetry off before it loads)

# isort: split
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from transformers import AutoModelForImageClassification


class _Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return self.model(pixels).logits


def write_peer(name: str, size: tuple[int, int], float_file: Path, int8_file: Path) -> None:
    model = _Logits(AutoModelForImageClassification.from_pretrained(name)).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            (torch.zeros(1, 3, *size),),
            float_file,
            input_names=["pixels"],
            output_names=["logits"],
            opset_version=17,
            dynamo=False,
        )
    logging.getLogger().setLevel(logging.ERROR)
    quantize_dynamic(
        float_file,
        int8_file,
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=True,
        weight_type=QuantType.QInt8,
    )
