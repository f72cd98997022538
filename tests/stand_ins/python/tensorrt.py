"""Stands in for TensorRT's module, with only the names that each version has."""

import ctypes
import os
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace as Names

import numpy as np
import replay

if os.environ.get("TRT_ONLY_TRTEXEC"):
    raise ImportError("No module named 'tensorrt'")

__version__ = os.environ["TRT_VERSION"]
MAJOR = replay.VERSION[0]
float32 = "float32"
MemoryPoolType = Names(WORKSPACE="workspace")
ProfilingVerbosity = Names(DETAILED="detailed")
LayerInformationFormat = Names(JSON="json")
NetworkDefinitionCreationFlag = Names(
    **({"EXPLICIT_BATCH": 0} if MAJOR < 11 else {}), **({"STRONGLY_TYPED": 1} if MAJOR > 8 else {})
)
WEAK_FLAGS = ("FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS") if MAJOR < 11 else ()
BuilderFlag = Names(**{name: name for name in ("TF32", *WEAK_FLAGS)})


class Logger:
    WARNING = 2

    def __init__(self, severity):
        pass


class OnnxParser:
    def __init__(self, network, logger):
        Runtime.has_plugins = True
        self.network = network

    def parse_from_file(self, path):
        self.network.file = Path(path).read_bytes()
        return True


class Layer:
    name, precision, output = "layers.0.attention/LayerNormalization_1/Pow_1", None, None

    def set_output_type(self, index, kind):
        self.output = kind


class Config:
    def __init__(self):
        self.flags, self.timings = {"TF32"}, b""
        self.set_flag, self.clear_flag = self.flags.add, self.flags.discard

    def set_memory_pool_limit(self, pool, size):
        self.workspace = size

    def add_optimization_profile(self, profile):
        pass

    def create_timing_cache(self, content):
        return Names(serialize=lambda: content + b".")

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timings = cache.serialize()


class Builder:
    create_builder_config = Config

    def __init__(self, logger):
        self.layer = Layer()

    def create_network(self, flags):
        return Names(flags=flags, num_layers=1, get_layer=lambda _: self.layer)

    def create_optimization_profile(self):
        return Names(set_shape=lambda name, least, usual, most: None)

    def build_serialized_network(self, network, config):
        replay.record(
            built="python",
            network=network.flags,
            flags=sorted(config.flags),
            pinned=[self.layer.precision, self.layer.output],
            builds_in_timing_cache=len(config.timings),
        )
        if os.environ.get("TRT_FAILS"):
            print(replay.capture(os.environ["TRT_FAILS"]), file=sys.stderr)
            return None
        return network.file


def init_libnvinfer_plugins(logger, namespace):
    Runtime.has_plugins = True


class Runtime:
    has_plugins = False

    def __init__(self, logger):
        assert self.has_plugins, "an engine with a group norm would not load"

    def deserialize_cuda_engine(self, plan):
        return Engine(plan)


class Engine:
    def __init__(self, plan):
        self.create_execution_context = lambda: Context(replay.load(plan))
        setattr(self, "device_memory_size" if MAJOR == 8 else "device_memory_size_v2", 3_000_000)

    def create_engine_inspector(self):
        return Inspector(weakref.ref(self))


class Inspector:
    def __init__(self, engine):
        self.engine = engine

    def get_engine_information(self, kind):
        return replay.layer_info()

    def __del__(self):
        if self.engine() is None and MAJOR == 8:  # it does not keep its engine alive
            os.abort()


class Context:
    def __init__(self, session):
        self.session, self.addresses = session, {}
        self.set_tensor_address = self.addresses.__setitem__
        self.kernel = ctypes.CFUNCTYPE(None)(self.compute)

    def set_input_shape(self, name, shape):
        outputs = {each.name: (shape[0], *each.shape[1:]) for each in self.session.get_outputs()}
        self.shapes = {name: shape, **outputs}

    def get_tensor_shape(self, name):
        return self.shapes[name]

    def execute_async_v3(self, stream):
        return ctypes.CDLL("libcuda.so.1").launch(self.kernel) == 0

    def compute(self):
        for name, values in replay.run(self.session, self.view("pixels")).items():
            self.view(name)[...] = values

    def view(self, name):
        pointer = ctypes.cast(self.addresses[name], ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(pointer, self.shapes[name])
