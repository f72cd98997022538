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
from vitedge.models.structure import BlockStructure, Record
from vitedge.models.swin import SwinBlock, adopt, cut_to, swin_blocks
from vitedge.quant.rules import OPSET
from vitedge.quant.scheme import Scheme
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME

# Always given, as a config could otherwise name a kernel to download and run.
ATTENTION = "eager"


class WrappedStructure(Record):
    """Enough for the library to build the architecture again. `scheme` is set once quantized.

    Only a Swin has `blocks`.
    """

    kind: Literal["wrapped"] = "wrapped"
    library: Literal["timm", "torchvision", "transformers"]
    architecture: str
    classes: int
    image_size: tuple[int, int]
    arguments: dict[str, Any] = Field(default_factory=dict)
    scheme: Scheme | None = None
    blocks: tuple[BlockStructure, ...] = ()


class Wrapped(nn.Module):
    """Such a model is quantized as a graph, which `quantized_graph` then holds."""

    def __init__(self, structure: WrappedStructure, module: nn.Module) -> None:
        super().__init__()
        adopt(module)
        self._built_as, self.module = structure, module
        self.quantized_graph: bytes | None = None
        self.eval().requires_grad_(False)

    @property
    def blocks(self) -> list[SwinBlock]:
        return swin_blocks(self.module)

    @property
    def structure(self) -> WrappedStructure:
        blocks = tuple(block.structure for block in self.blocks)
        return self._built_as.model_copy(update={"blocks": blocks})

    def note(self, **changes: object) -> None:
        """What the module does not show of its structure."""
        self._built_as = self._built_as.model_copy(update=changes)

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.module(pixels)
        logits: Tensor = output.logits if self._built_as.library == "transformers" else output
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
    elif structure.library == "transformers" and any(
        name in names for names in transformers_classifiers().values()
    ):
        module = _from_transformers(name, classes, structure.arguments)
    else:
        raise InputError(f"The installed {structure.library} has no '{name}'. Upgrade it.")
    if structure.blocks:
        cut_to(module, structure.blocks)
    return module


def transformers_classifiers() -> dict[str, tuple[str, ...]]:
    """The names of its image classifiers, by `model_type`."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    return {
        kind: (names,) if isinstance(names, str) else tuple(names)
        for kind, names in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.items()
        if kind != "timm_wrapper"
    }


def _from_transformers(name: str, classes: int, arguments: dict[str, Any]) -> nn.Module:
    import transformers

    kind = getattr(transformers, name)
    config = kind.config_class.from_dict(dict(arguments))
    config.id2label = {index: str(index) for index in range(classes)}
    config._attn_implementation = ATTENTION
    module: nn.Module = kind(config)
    return module
