"""Showing that an engine works, by running a tiny model on it and checking the answer."""

from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from vitedge.quant.rules import OPSET
from vitedge.runtime.deployable import Deployable, Deployment
from vitedge.runtime.hashing import file_sha256
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME
from vitedge.support.errors import VitedgeError
from vitedge.targets.hosts import Host
from vitedge.targets.target import TORCH_ENGINES

SIDE = 4
FRAMING = Preprocessing((SIDE, SIDE), (SIDE, SIDE), "squash", "nearest", (0, 0, 0), (1, 1, 1))
WEIGHTS = np.random.default_rng(0).random((3 * SIDE**2, 8), np.float32)


def try_engine(host: Host, engine: str) -> None:
    """An engine can be imported, and list a provider, and still fail to start."""
    if engine in TORCH_ENGINES:
        from vitedge.targets.torch_gpu import TorchGpu

        return TorchGpu(engine).try_out()
    with TemporaryDirectory() as scratch:
        file, picture = Path(scratch, "trial.onnx"), Path(scratch, "white.png")
        file.write_bytes(_one_layer())
        Image.new("RGB", (SIDE, SIDE), "white").save(picture)
        digests = [file_sha256(file), file_sha256(picture)]
        there = host.place(dict(zip(digests, (file, picture), strict=True)))
        made = Deployment(engine, tensorrt="8.2", weakly_typed=True)
        model = Deployable(
            "a trial", Path(there[digests[0]]), digests[0], "fp32", FRAMING, made, {}
        )
        [logits] = host.call("logits", engine, 1, model=asdict(model), files=[there[digests[1]]])
    if not np.allclose(logits, WEIGHTS.sum(0), rtol=0.01):
        raise VitedgeError(f"{engine} starts, but gets a trial wrong. Install it again.")
    return None


def _one_layer() -> bytes:
    nodes = [
        helper.make_node("Flatten", [INPUT_NAME], ["row"]),
        helper.make_node("MatMul", ["row", "weights"], [OUTPUT_NAME]),
    ]
    pixels = helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])
    logits = helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, ["batch", 8])
    weights = numpy_helper.from_array(WEIGHTS, "weights")
    graph = helper.make_graph(nodes, "trial", [pixels], [logits], [weights])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    return bytes(model.SerializeToString())
