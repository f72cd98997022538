"""Architectures that keep their own modules: CNNs, and transformers that our ViT cannot hold."""

import io
import warnings
from typing import Any, Literal

import onnx
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from vitedge.errors import InputError, VitedgeError, first_line
from vitedge.models.onnx_cleanup import fold_padding
from vitedge.models.structure import Record
from vitedge.quant.rules import OPSET
from vitedge.quant.scheme import Scheme
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME


class WrappedStructure(Record):
    """Enough for the library to build the architecture again. `scheme` is set once quantized."""

    kind: Literal["wrapped"] = "wrapped"
    library: Literal["timm", "torchvision"]
    architecture: str
    classes: int
    image_size: tuple[int, int]
    arguments: dict[str, Any] = Field(default_factory=dict)
    scheme: Scheme | None = None


class Wrapped(nn.Module):
    """Such a model is quantized as a graph, which `quantized_graph` then holds."""

    def __init__(self, structure: WrappedStructure, module: nn.Module) -> None:
        super().__init__()
        self.structure = structure
        self.module = module
        self.quantized_graph: bytes | None = None
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.module(pixels)
        return logits

    def macs(self) -> int:
        with FlopCounterMode(display=False) as counter:
            self(self._blank_images(1))
        return int(counter.get_total_flops()) // 2

    def float_graph(self) -> onnx.ModelProto:
        """The module as ONNX, with batch normalisation folded and the batch size left free."""
        file: Any = io.BytesIO()
        try:
            with warnings.catch_warnings():
                # The tracer only guesses at faults; the export is verified by running it.
                warnings.simplefilter("ignore")
                torch.onnx.export(
                    self,
                    (self._blank_images(2),),
                    file,
                    input_names=[INPUT_NAME],
                    output_names=[OUTPUT_NAME],
                    dynamic_axes={INPUT_NAME: {0: "batch"}, OUTPUT_NAME: {0: "batch"}},
                    opset_version=OPSET,
                    dynamo=False,  # the newer exporter cannot write opset 17
                )
        except RuntimeError as error:
            raise VitedgeError(
                f"{self.structure.architecture} cannot be written as ONNX ({first_line(error)}). "
                "Choose another architecture."
            ) from error
        return fold_padding(onnx.load_from_string(file.getvalue()), self._blank_images(1).numpy())

    def _blank_images(self, count: int) -> Tensor:
        return torch.zeros(count, 3, *self.structure.image_size)


def build_module(structure: WrappedStructure) -> nn.Module:
    """The architecture without trained weights. Only names that the library lists are built."""
    import timm
    import torchvision

    name, classes = structure.architecture, structure.classes
    module: nn.Module
    if structure.library == "timm" and name in timm.list_models():
        # Spelling out the loading options keeps stored arguments from supplying them.
        module = timm.create_model(
            name,
            pretrained=False,
            checkpoint_path=None,
            num_classes=classes,
            exportable=True,
            **structure.arguments,
        )
    elif structure.library == "torchvision" and name in torchvision.models.list_models():
        module = torchvision.models.get_model(
            name, weights=None, num_classes=classes, **structure.arguments
        )
    else:
        raise InputError(f"The installed {structure.library} has no '{name}'. Upgrade it.")
    return module
