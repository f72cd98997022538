"""Building an engine with TensorRT's Python API, 8.5 to 11, and what a build is asked for."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..deployable import Deployable
from ..machine import parse_version
from ..manifest import INPUT_NAME

PLAN_FILE = "model.plan"
LAYERS_FILE = "layers.json"


@dataclass(frozen=True)
class Build:
    """The engine and its layers go into `folder`. `allow` is for a weakly typed graph alone."""

    onnx: str
    folder: str
    timing_cache: str
    shape: list[int]
    workspace_mib: int
    weakly_typed: bool
    allow: list[str]
    float32_layers: list[str]
    fixed_batch: bool = False

    @classmethod
    def of(
        cls, model: Deployable, folder: str, timing_cache: str, workspace_mib: int, batch_size: int
    ) -> Build:
        made, shape = model.deployment, list(model.input_shape(batch_size))
        narrow = sorted({made.float_precision, model.precision} - {"fp32"})
        typing = made.weakly_typed, narrow if made.weakly_typed else [], made.float32_layers
        file = str(model.file.resolve())
        return cls(file, folder, timing_cache, shape, workspace_mib, *typing, made.fixed_batch)


def build(settings: dict[str, Any]) -> None:
    """For a process of its own: the builder is native code, and keeps gigabytes when done."""
    job, trt = Build(**settings), importlib.import_module("tensorrt")
    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    network = builder.create_network(_network_flags(trt, job))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(job.onnx):
        sys.exit("\n".join(f"[E] {parser.get_error(each)}" for each in range(parser.num_errors)))
    config = _configure(trt, builder, network, job)
    stored = Path(job.timing_cache)
    timings = config.create_timing_cache(stored.read_bytes() if stored.exists() else b"")
    if timings is not None:
        config.set_timing_cache(timings, False)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        sys.exit("[E] The builder gave no engine")
    Path(job.folder, PLAN_FILE).write_bytes(plan)
    if timings is not None:
        stored.write_bytes(timings.serialize())
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        sys.exit("[E] The engine was built, but does not load")
    inspector = engine.create_engine_inspector()
    layers = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
    Path(job.folder, LAYERS_FILE).write_text(layers, encoding="utf-8")
    del inspector, engine  # in this order, as in 8.5 neither keeps its maker alive


def _network_flags(trt: Any, job: Build) -> int:
    flags = trt.NetworkDefinitionCreationFlag
    if parse_version(trt.__version__)[0] == 8:
        return 1 << int(flags.EXPLICIT_BATCH)
    return 0 if job.weakly_typed else 1 << int(flags.STRONGLY_TYPED)


def _configure(trt: Any, builder: Any, network: Any, job: Build) -> Any:
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job.workspace_mib << 20)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)
    profile = builder.create_optimization_profile()
    profile.set_shape(INPUT_NAME, job.shape, job.shape, job.shape)
    config.add_optimization_profile(profile)
    for precision in job.allow:
        config.set_flag(getattr(trt.BuilderFlag, precision.upper()))
    if job.float32_layers:
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name in job.float32_layers:
            layer.precision = trt.float32
            layer.set_output_type(0, trt.float32)
    return config
