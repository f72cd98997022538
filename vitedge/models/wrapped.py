"""Architectures that keep their own modules: CNNs, and transformers that our ViT cannot hold.

Branches and norms that serve only training are fused in the exported graph, as in RepVGG (Ding et
al., 2021). A checkpoint keeps them apart, unless its weights came fused.
"""

import copy
import hashlib
import io
import warnings
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import onnx
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from vitedge.models.graphs.feature_maps import (
    before_last_convolution,
    before_last_pool,
    up_to_stride,
    with_lr_aspp,
)
from vitedge.models.graphs.files import MAX_FILE_BYTES, OPSET, fold_padding, name_global_pools
from vitedge.models.graphs.module import GraphModule
from vitedge.models.graphs.quantized import QuantizedGraph, write_qdq
from vitedge.models.network import (
    Network,
    NoLinearHeadError,
    Readout,
    WrappedStructure,
    linear_from,
)
from vitedge.models.quantization import ACTIVATION_LEVELS
from vitedge.models.swin import SwinBlock, cut_to, make_prunable, swin_blocks
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME
from vitedge.support.messages import InputError, VitedgeError, first_line

FUSED = "is_fused_by_vitedge"
# What timm's modules that can fuse themselves have.
TIMM_METHODS = ("fuse", "reparameterize", "switch_to_deploy")
# Always given, as a config could otherwise name a kernel to download and run.
ATTENTION = "eager"
# For layer-wise rate decay, parameters are cut in order into as many levels as a ViT-B has.
LEVELS = 13
# The pixels of a side that one feature of a finer map stands for, at most.
PATCH_STRIDE = 16
SECOND_HEADS = ("head_dist", "classifier_distill")
GRAPH_FILE = "quantized.onnx"
BODY_FILE = "body.onnx"


def fused(module: nn.Module) -> nn.Module:
    """A copy that gives the same answers with fewer layers, or else `module` itself."""
    parts = list(module.modules())
    can_fuse = any(_fuses_itself(part) or _is_normed_linear(part) for part in parts)
    if not can_fuse or any(map(is_marked_fused, parts)):
        return module
    from timm.utils.model import reparameterize_model

    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):  # new layers draw random weights
            module = reparameterize_model(copy.deepcopy(module).eval(), inplace=True)
    except AttributeError:  # the user has fused it, and its branches are gone
        return module
    vars(module)[FUSED] = True
    part: Any
    for part in list(filter(_is_normed_linear, module.modules())):
        part.linear = nn.utils.fuse_linear_bn_eval(part.linear, part.batch_norm)
        part.batch_norm = nn.Identity()
    return module.eval().requires_grad_(False)


def is_marked_fused(module: nn.Module) -> bool:
    return FUSED in vars(module)


def _fuses_itself(part: nn.Module) -> bool:
    return any(hasattr(type(part), method) for method in TIMM_METHODS)


def _is_normed_linear(part: nn.Module) -> bool:
    """Of Hugging Face's LeViT. The tracer folds a batch norm only into a convolution."""
    return type(part).__name__ == "MLPLayerWithBN"


class Wrapped(Network):
    """Such a model is quantized as a graph, whose file `quantized_graph` then holds.

    The module stays in float. `simulation` is the quantized form in PyTorch, until it is saved.
    """

    knows_its_size = False
    finetuning_rate = 3e-4

    def __init__(self, structure: WrappedStructure, module: nn.Module) -> None:
        super().__init__()
        make_prunable(module)
        _forget_attention_biases(module)
        self._built_as, self.module = structure, module
        self.quantized_graph: bytes | None = None
        # In a list, which keeps it out of the module's own weights.
        self._simulations: list[QuantizedGraph] = []
        self.eval().requires_grad_(False)

    @classmethod
    def of_graph(
        cls, body: bytes, head: nn.Module, name: str, classes: int, size: tuple[int, int]
    ) -> Self:
        structure = WrappedStructure(
            library="onnx",
            architecture=name,
            classes=classes,
            image_size=size,
            arguments={"sha256": hashlib.sha256(body).hexdigest()},
        )
        return cls(structure, GraphModule(body, head))

    @classmethod
    def restored(
        cls, structure: WrappedStructure, tensors: dict[str, Tensor], folder: Path
    ) -> Self:
        """From a checkpoint, whose `folder` has any `stored_graphs`."""
        if structure.has_own_layers:
            weight = tensors.get("module.head.weight")
            head = (
                nn.Identity()
                if weight is None
                else linear_from(weight, tensors["module.head.bias"])
            )
            network = cls(structure, GraphModule((folder / BODY_FILE).read_bytes(), head))
        else:
            network = cls(structure, build_module(structure))
        network.load_state_dict(tensors)
        if structure.scheme:
            network.quantized_graph = (folder / GRAPH_FILE).read_bytes()
        return network

    def stored_graphs(self) -> dict[str, bytes]:
        body = self.module.body if isinstance(self.module, GraphModule) else None
        return {name: x for name, x in ((BODY_FILE, body), (GRAPH_FILE, self.quantized_graph)) if x}

    @property
    def blocks(self) -> list[SwinBlock]:
        return swin_blocks(self.module)

    @property
    def structure(self) -> WrappedStructure:
        blocks = tuple(block.structure for block in self.blocks)
        return self._built_as.model_copy(update={"blocks": blocks, "layer_names": self._names})

    @cached_property
    def _names(self) -> list[str]:
        return list(self.weight_layers())

    def weight_layers(self) -> dict[str, nn.Linear | nn.Conv2d]:
        """Those of the exported graph, by their names in the source library."""
        layers = fused(self.module).named_modules()
        return {name: layer for name, layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)}

    @property
    def simulation(self) -> QuantizedGraph:
        return self._simulations[0]

    def set_quantized(self, simulation: QuantizedGraph) -> None:
        self._simulations = [simulation]
        self.quantized_graph = write_qdq(simulation).SerializeToString()
        self._built_as = self._built_as.model_copy(update={"scheme": simulation.scheme})

    def dequantize(self) -> None:
        self._simulations, self.quantized_graph = [], None
        self._built_as = self._built_as.model_copy(update={"scheme": None})

    def gaps_from_simulation(self, pixels: Tensor) -> list[float]:
        """At each rounding, how many steps the quantized graph is from its simulation, on average.

        In a deep network, one tie that falls the other way can change all that follows. So the
        simulation goes on from the graph's own values. One that was loaded has no simulation.
        """
        if not self._simulations:
            return []
        simulation, graph, gaps = self.simulation, self.graph(), []
        graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in simulation.roundings)
        theirs = CpuSession(graph.SerializeToString(), for_gpu=True).outputs(pixels.numpy())

        def follow(name: str, values: Tensor) -> Tensor | None:
            if name not in simulation.roundings:
                return None
            rounding, found = simulation.roundings[name], torch.from_numpy(theirs[name])
            gaps.append(float(((rounding(values) - found) / rounding.scale).abs().mean()))
            return found

        logits = simulation.graph(pixels, follow, simulation.constants())
        # The logits are counted in the steps that rounding them would take.
        apart = (logits - torch.from_numpy(theirs[OUTPUT_NAME])).abs().mean()
        return [*gaps, float(ACTIVATION_LEVELS * apart / logits.abs().max().clamp(min=1))]

    def check_exportable(self, name: str) -> None:
        if 4 * (parameters := sum(each.numel() for each in self.parameters())) > MAX_FILE_BYTES:
            raise InputError(
                f"{name} has {parameters / 1e6:.0f} million parameters, and only a plain ViT can "
                "be written past 2 GiB. Choose a model below 530 million."
            )

    def check_capturable(self, name: str, engine: str) -> None:
        """A user's traced graph reads shapes back from the GPU, which no CUDA graph allows."""
        if self._built_as.has_own_layers:
            raise InputError(
                f"{name} is kept as its traced graph, which {engine} cannot run. "
                "Use --target onnxruntime-cuda or tensorrt."
            )

    def check_size(self, size: tuple[int, int]) -> None:
        try:
            self(torch.zeros(1, 3, *size))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{self._built_as.architecture} cannot run at {size[0]} x {size[1]} px. Keep its "
                "own size."
            ) from error

    def resize(self, size: tuple[int, int]) -> None:
        self._built_as = self._built_as.model_copy(update={"image_size": size})

    def reset_classifier(self, classes: int) -> None:
        """The library builds the module again, as a backbone may have no layer to replace."""
        structure = self.structure.model_copy(update={"classes": classes})
        if isinstance(self.module, GraphModule):
            if self.structure.classes and not self.classifier():
                raise NoLinearHeadError(structure.architecture)
            blank = torch.zeros(classes, self.module.features(self._blank_image()).shape[-1])
            self.module.head = (
                linear_from(blank, torch.zeros(classes)) if classes else nn.Identity()
            )
            self._built_as, self._names = structure, list(self.weight_layers())
            return
        rebuilt = Wrapped(structure, build_module(structure))
        name, head = rebuilt.classifier() or ("", None)
        old, new = self.state_dict(), rebuilt.state_dict()
        body = {key: old.get(key) for key in new if not key.startswith(f"{name}.")}
        fits = all(kept is not None and kept.shape == new[key].shape for key, kept in body.items())
        if not fits or (classes and (head is None or head.bias is None)):
            raise NoLinearHeadError(structure.architecture)
        rebuilt.load_state_dict(body, strict=False)
        for weights in head.parameters() if head else ():
            nn.init.zeros_(weights)
        self._built_as, self.module, self._names = structure, rebuilt.module, rebuilt._names

    def change_readout(self, readout: Readout) -> None:
        """To a map, for which it is cut ahead of its last pool, and kept as that graph."""
        classes, name = self.structure.with_readout(readout).classes, self._built_as.architecture
        self._become_graph(before_last_pool(self.float_graph(), name), classes)

    def keep_patches(self) -> None:
        pixels, name = self._blank_image(), self._built_as.architecture
        if self(pixels).ndim < 4:
            body = up_to_stride(self.float_graph(), pixels.numpy(), PATCH_STRIDE, name)
            self._become_graph(body, 0)

    def read_pixels(self, classes: int) -> None:
        """A segmenter keeps its own decoder, and any other network gets that of LR-ASPP."""
        generator, name = torch.Generator().manual_seed(0), self._built_as.architecture
        pixels = torch.randn(1, 3, *self.structure.image_size, generator=generator)
        if self(pixels).ndim < 4:
            self._become_graph(with_lr_aspp(self.float_graph(), pixels.numpy(), name), classes)
        elif self.classifier():
            self.reset_classifier(classes)
        else:
            self._become_graph(before_last_convolution(self.float_graph(), name), classes)

    def _become_graph(self, body: bytes, classes: int) -> None:
        self.module = GraphModule(body, nn.Identity())
        own = {"library": "onnx", "classes": 0, "arguments": {}, "is_fused": False}
        self._built_as = self._built_as.model_copy(update=own)
        self.reset_classifier(classes)

    def classifier(self) -> tuple[str, nn.Linear] | None:
        """A head for distillation gives only half of each logit."""
        head = super().classifier()
        if isinstance(self.module, GraphModule) and head and head[1] is not self.module.head:
            return None
        return None if head and any(name in head[0] for name in SECOND_HEADS) else head

    def parameter_depths(self) -> dict[str, int]:
        names = [name for name, _ in self.named_parameters()]
        return {name: at * LEVELS // len(names) for at, name in enumerate(reversed(names))}

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.module(pixels)
        _forget_attention_biases(self.module)
        logits: Tensor = output.logits if self._built_as.library == "transformers" else output
        return logits

    def macs(self, trimmed: bool) -> int:
        with FlopCounterMode(display=False) as counter:
            (self._fused() if trimmed else self)(self._blank_image())
        return int(counter.get_total_flops()) // 2

    def graph(self) -> onnx.ModelProto:
        quantized = self.quantized_graph
        return onnx.load_from_string(quantized) if quantized else self.float_graph()

    def float_graph(self) -> onnx.ModelProto:
        """The module as ONNX, fused, with batch normalisation folded and the batch size free."""
        if isinstance(self.module, GraphModule):
            shape = self(self._blank_image()).shape[1:]
            graph = self.module.as_onnx(self.structure.image_size, *shape)
        else:
            graph = trace(self._fused(), self.structure.image_size, self.structure.architecture)
        return fold_padding(graph, self._blank_image().numpy())

    def _fused(self) -> "Wrapped":
        twin = copy.copy(self)
        twin._modules = {"module": fused(self.module)}
        return twin

    def _blank_image(self) -> Tensor:
        return torch.zeros(1, 3, *self.structure.image_size)


def trace(module: nn.Module, size: tuple[int, int], name: str) -> onnx.ModelProto:
    file: Any = io.BytesIO()
    try:
        with warnings.catch_warnings():
            # The tracer only guesses at faults; the export is verified by running it.
            warnings.simplefilter("ignore")
            blank = (torch.zeros(2, 3, *size),)
            # The exporter cannot enter TorchScript from an ordinary module.
            is_scripted = any(isinstance(x, torch.jit.ScriptModule) for x in module.modules())
            torch.onnx.export(
                torch.jit.trace(module, blank, check_trace=False) if is_scripted else module,
                blank,
                file,
                input_names=[INPUT_NAME],
                output_names=[OUTPUT_NAME],
                dynamic_axes={INPUT_NAME: {0: "batch"}, OUTPUT_NAME: {0: "batch"}},
                opset_version=OPSET,
                dynamo=False,  # the newer exporter cannot write opset 17
            )
    except Exception as error:  # the exporter and the traced code may raise anything
        raise VitedgeError(
            f"{name} cannot be written as ONNX ({first_line(error)}). Choose another architecture."
        ) from error
    return name_global_pools(onnx.load_from_string(file.getvalue()))


def _forget_attention_biases(module: nn.Module) -> None:
    """LeViT and its kin cache them in evaluation mode, which is the mode that we also train in."""
    for part in module.modules():
        vars(part).get("attention_bias_cache", {}).clear()


def build_module(structure: WrappedStructure) -> nn.Module:
    """The architecture without trained weights. Only names that the library lists are built."""
    import timm
    import torchvision

    name, classes, arguments = structure.architecture, structure.classes, structure.arguments
    library = structure.library
    module: nn.Module
    if library == "timm" and name in timm.list_models():
        # Spelling out the loading options keeps stored arguments from supplying them.
        module = timm.create_model(
            name,
            pretrained=False,
            checkpoint_path=None,
            num_classes=classes,
            exportable=True,
            **arguments,
        )
    elif library == "torchvision" and name in torchvision.models.list_models():
        options = {"weights": None, "num_classes": classes or 1}
        module = torchvision.models.get_model(name, **options, **arguments)
        heads = [key for key, part in module.named_modules() if isinstance(part, nn.Linear)]
        for key in [] if classes else heads[-1:]:
            module.set_submodule(key, nn.Identity())
    elif library == "transformers" and name in chain(*transformers_classifiers().values()):
        module = _from_transformers(name, classes, arguments)
    else:
        raise InputError(f"The installed {library} has no '{name}'. Upgrade it.")
    if structure.blocks:
        cut_to(module, structure.blocks)
    return fused(module) if structure.is_fused else module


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
    config = kind.config_class.from_dict(copy.deepcopy(arguments))  # LeViT changes its lists
    config.id2label = {index: str(index) for index in range(classes)}
    config._attn_implementation = ATTENTION
    module: nn.Module = kind(config)
    return module
