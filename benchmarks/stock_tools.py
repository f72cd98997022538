"""Other tools, used as their manuals say. Each starts from PyTorch's own export of the source."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import vitedge.runtime  # noqa: F401  (switches the tools' telemetry off before they load)

# isort: split
import numpy as np
import torch
from onnxruntime import quantization
from transformers import AutoModelForImageClassification

from vitedge.data.folders import ImageFile
from vitedge.runtime.inputs.preprocessing import Preprocessing

# ONNX Runtime's calibration holds every tensor of every image, so it gets fewer than NNCF's 300.
STATIC_IMAGES, NNCF_IMAGES = 64, 300
MATRIX_PRODUCTS = {
    "op_types_to_quantize": ["MatMul"],
    "per_channel": True,
    "reduce_range": True,
    "weight_type": quantization.QuantType.QInt8,
}


class Stock(torch.nn.Module):
    def __init__(self, name: str):
        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained(name).eval()

    def forward(self, pixels):
        return self.model(pixels).logits


def write_float(
    module: torch.nn.Module, size: tuple[int, int], file: Path, any_batch: bool = True
) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            (torch.zeros(1, 3, *size),),
            file,
            input_names=["pixels"],
            output_names=["logits"],
            dynamic_axes={"pixels": {0: "batch"}} if any_batch else None,
            opset_version=17,
            dynamo=False,
        )


def write_dynamic(float_file: Path, file: Path) -> None:
    logging.getLogger().setLevel(logging.ERROR)
    quantization.quantize_dynamic(float_file, file, **MATRIX_PRODUCTS)


def write_static(
    float_file: Path, file: Path, images: Sequence[ImageFile], preprocessing: Preprocessing
) -> None:
    options = MATRIX_PRODUCTS | {"extra_options": {"MatMulConstBOnly": True}}
    _quantize_static(float_file, file, images, preprocessing, options)


def write_static_cnn(
    float_file: Path, file: Path, images: Sequence[ImageFile], preprocessing: Preprocessing
) -> None:
    prepared = float_file.with_name("prepared.onnx")
    quantization.quant_pre_process(float_file, prepared, skip_symbolic_shape=True)
    options = MATRIX_PRODUCTS | {"op_types_to_quantize": None}
    _quantize_static(prepared, file, images, preprocessing, options)


def _quantize_static(
    float_file: Path,
    file: Path,
    images: Sequence[ImageFile],
    preprocessing: Preprocessing,
    options: dict,
) -> None:
    batches = _pixels(images[:STATIC_IMAGES], preprocessing)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(({"pixels": pixels} for pixels in batches), None)

    logging.getLogger().setLevel(logging.ERROR)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(float_file, file, Reader(), activation_type=unsigned, **options)


def write_nncf(
    float_file: Path, file: Path, images: Sequence[ImageFile], preprocessing: Preprocessing
) -> None:
    nncf, openvino, pixels = _nncf_with(images, preprocessing)
    model = openvino.Core().read_model(float_file)
    quantized = nncf.quantize(model, pixels, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(quantized, file, compress_to_fp16=False)


def write_nncf_cnn(
    float_file: Path,
    file: Path,
    images: Sequence[ImageFile],
    preprocessing: Preprocessing,
    preset: str,
) -> None:
    """`convert_model` fuses swish first. Without that, NNCF is slower and far less accurate."""
    nncf, openvino, pixels = _nncf_with(images, preprocessing)
    model = openvino.convert_model(float_file)
    quantized = nncf.quantize(model, pixels, preset=nncf.QuantizationPreset(preset))
    openvino.save_model(quantized, file, compress_to_fp16=False)


def _nncf_with(images: Sequence[ImageFile], preprocessing: Preprocessing) -> tuple:
    os.environ["NNCF_CI"] = "1"  # its switch for telemetry
    import nncf
    import openvino

    pixels = nncf.Dataset(images[:NNCF_IMAGES], lambda image: preprocessing.load(image.path)[None])
    return nncf, openvino, pixels


def neural_compressor(name: str) -> torch.nn.Module:
    """Its default for weights, which it runs in PyTorch. It writes no ONNX."""
    from neural_compressor.torch.quantization import RTNConfig, convert, prepare

    logging.getLogger("neural_compressor").setLevel(logging.ERROR)
    rounded = convert(prepare(Stock(name), RTNConfig(use_layer_wise=False)))
    del rounded.save  # a method that it attaches, which cannot be unpickled
    return rounded


def _pixels(images: Sequence[ImageFile], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    return (preprocessing.load(image.path)[None] for image in images)
