"""A target: the engine that a model is made for, and the numbers and graph that it wants."""

import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from vitedge.deploy.presets import ARM_CPUS, BOARDS, ArmPreset, BoardPreset, GraphRules, parser_of
from vitedge.models.graphs.files import OPSET
from vitedge.runtime.deployable import Deployment
from vitedge.runtime.engines import ENGINES, ONNXRUNTIME, ONNXRUNTIME_CUDA, TENSORRT, Engine
from vitedge.runtime.machine import parse_version
from vitedge.runtime.manifest import model_bytes
from vitedge.support.messages import InputError, log, suggestion

if TYPE_CHECKING:
    from vitedge.models.quantization import Scheme

FLOAT_PRECISIONS = ("fp32", "fp16", "bf16")
# The first with half-precision scales and FP8.
STRONG_OPSET = 19
# These run the checkpoint, and so only where vitedge is installed.
PYTORCH = Engine(
    "cuda",
    "vitedge.deploy.torch_gpu.TorchGpu",
    "torch",
    "gpu",
    ("fp16", "bf16", "fp32"),
    bundle_engine=ONNXRUNTIME_CUDA,
)
TORCH_TENSORRT = replace(
    PYTORCH,
    name="torch-tensorrt",
    backend="vitedge.deploy.torch_gpu.TorchTensorRT",
    package="torch-tensorrt",
)
# A build takes about this much whatever the model, and then holds the weights three times.
BUILDER_GB = 1.5

KNOWN_VERSION = re.compile(r"(8\.[2-6]|1[01](\.\d{1,2})?)(\.\d{1,3}){0,2}")


@dataclass(frozen=True)
class Target:
    """`float_precision` is that of whatever is not quantized.

    `tensorrt` is the version that graphs are written for. Without a `named_version`, the
    machine that measures has the last word on it.
    """

    name: str
    engine: Engine
    precisions: tuple[str, ...]
    float_precision: str
    tensorrt: str | None = None
    named_version: str | None = None
    board: BoardPreset | None = None
    arm: ArmPreset | None = None

    @property
    def names_a_machine(self) -> bool:
        return bool(self.board or self.arm or self.named_version)

    @property
    def on_gpu(self) -> bool:
        return self.engine.on_gpu

    @property
    def rules(self) -> GraphRules:
        half = self.float_precision == "fp16"
        if not self.tensorrt:
            return GraphRules(self.on_gpu, half, plain_attention=self.engine.plain_attention)
        parser = parser_of(self.tensorrt)
        is_strong = parser.opset >= STRONG_OPSET
        return GraphRules(
            for_gpu=True,
            half=half,
            opset=STRONG_OPSET if is_strong else min(parser.opset, OPSET),
            layer_norm="LayerNormalization" in parser.operators,
            weakly_typed=not is_strong,
            plain_attention=True,
        )

    def key(self) -> list[object]:
        """All that a bundle takes from its target."""
        return [self.name, asdict(self.rules), asdict(self.deployment([]))]

    def require(self, precision: str) -> None:
        if precision in self.precisions:
            return
        remedy = f"It has {', '.join(self.precisions)}."
        if precision == "int8":
            remedy += " Use a recipe that does not quantize, such as `gpu`."
        elif precision == "fp8" and self.tensorrt:
            remedy += " FP8 needs TensorRT 10, and Thor or a GPU from Ada on."
        raise InputError(f"The target {self.name} has no precision '{precision}'. {remedy}")

    def scheme_for(self, precision: str) -> "Scheme":
        """How a model must be quantized to be right and fast here."""
        from vitedge.models.quantization import ARM_SCHEME, SCHEMES

        if precision == "int4":
            return self.scheme_for("int8").with_4_bit_weights()
        self.require(precision)
        schemes = [ARM_SCHEME] if self.arm else [SCHEMES[name] for name in self.engine.schemes]
        return next(each for each in schemes if each.precision == precision)

    def takes(self, scheme: "Scheme") -> bool:
        if scheme.group:
            return self.engine.is_reference
        # What is safe on every x86 CPU is safe on ARM too.
        makers = self, replace(self, arm=None)
        return any(scheme == each.scheme_for(scheme.weights) for each in makers)

    def grouped_weights_warning(self) -> str | None:
        if not self.arm or self.arm.has_dot_product:
            return None
        where = "On an ARM CPU" if self.arm.has_dot_product is None else f"On a {self.arm.title},"
        return (
            f"{where} without dot-product instructions, `quantize_weights` computes in float. The "
            "file is small there, but no faster than the original. For speed, use `int8`."
        )

    def in_float(self, precision: str | None) -> Self:
        if precision is None:
            return self
        self.require(precision := precision.lower())
        if precision not in FLOAT_PRECISIONS:
            raise InputError(
                f"Here --precision is that of the float layers, and {precision} comes from a "
                f"recipe. Use one that quantizes, or `vitedge export --precision {precision}`."
            )
        return replace(self, float_precision=precision)

    def with_tensorrt(self, version: str, capability: str | None = None) -> Self:
        has_fp8 = parse_version(version) >= (10,) and parse_version(capability or "8.9") >= (8, 9)
        precisions = tuple(each for each in self.precisions if has_fp8 or each != "fp8")
        return replace(self, tensorrt=version, precisions=precisions)

    def deployment(self, float32_layers: list[str]) -> Deployment:
        rules, oldest = self.rules, None
        if self.tensorrt and not rules.weakly_typed:
            oldest = "10.0"
        elif self.tensorrt:
            oldest = ".".join(self.tensorrt.split(".")[:2])
        engine = (self.engine.bundle_engine or self.engine).name
        return Deployment(engine, self.float_precision, oldest, rules.weakly_typed, float32_layers)

    def check_graph(self, model_file: Path) -> dict[str, int]:
        """Refuse a file that would not run as intended, or give what was found."""
        if self.tensorrt:
            return {"linted_nodes": self._lint(model_file, self.tensorrt)}
        if self.on_gpu:
            return {}
        from vitedge.deploy.graph_checks import count_integer_kernels

        return {"integer_kernels": count_integer_kernels(model_file, self.engine.is_reference)}

    def _lint(self, model_file: Path, version: str) -> int:
        import onnx

        from vitedge.deploy.graph_checks import lint

        model = onnx.load(model_file, load_external_data=False)
        if faults := lint(model, version, self.precisions):
            others = f" ({len(faults) - 1} more faults)" if len(faults) > 1 else ""
            raise InputError(
                f"TensorRT {version} on {self.name} cannot take this graph: {faults[0]}{others}. "
                f"If it was made for another target, make it again with --target {self.name}@"
                f"{version}; if not, choose another model or a smaller input.",
                details=faults[1:5],
            )
        needed_gb = BUILDER_GB + 3 * model_bytes(model_file) / 1e9
        if self.board and needed_gb > self.board.memory_gb:
            log.warning(
                "Building this model may take %.0f GB, and %s may have only %d. Add swap there.",
                *(needed_gb, self.name, self.board.memory_gb),
            )
        return len(model.graph.node)


def _on_any_machine(engine: Engine) -> Target:
    return Target(engine.name, engine, engine.precisions, engine.precisions[0], engine.tensorrt)


TARGETS = {
    target.name: target
    for target in [
        *map(_on_any_machine, (*ENGINES.values(), PYTORCH, TORCH_TENSORRT)),
        *(replace(_on_any_machine(ONNXRUNTIME), name=x, arm=ARM_CPUS[x]) for x in ARM_CPUS),
        *(
            Target(name, TENSORRT, tuple(each.precisions), "fp16", each.tensorrt, board=each)
            for name, each in BOARDS.items()
        ),
    ]
}
CPU_TARGET = TARGETS[ONNXRUNTIME.name]


def find_target(given: str, float_precision: str | None = None) -> Target:
    """`given` is a name, or NAME@VERSION for another version of TensorRT."""
    name, has_version, version = given.lower().partition("@")
    if name not in TARGETS:
        raise InputError(
            f"Unknown target '{name}'.{suggestion(name, TARGETS)} Use one of: {', '.join(TARGETS)}."
        )
    target = TARGETS[name]
    if has_version:
        if not target.tensorrt or not KNOWN_VERSION.fullmatch(version):
            raise InputError(
                f"'{given}' is no target. After the @ goes a version of TensorRT, not of JetPack, "
                "from 8.2 to 11, as in tensorrt@8.6 or jetson-orin-nano@8.5."
            )
        oldest = version if "." in version else f"{version}.0"
        target = replace(target.with_tensorrt(oldest), named_version=version)
    return target.in_float(float_precision)
