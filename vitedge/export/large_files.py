"""Writing a graph whose weights may be more than the 2 GiB that one ONNX file holds."""

import hashlib
import math
from pathlib import Path

import onnx
from onnx.external_data_helper import set_external_data

from vitedge.runtime.manifest import WEIGHTS_SUFFIX

MAX_FILE_BYTES = 2**31 - 2**24


def save_graph(model: onnx.ModelProto, path: Path) -> None:
    """Past the limit, the matrices move out of `model`, to a file beside it.

    That is named by its hash, so the graph's own hash still stands for all of the model.
    """
    stored = (tensor for tensor in model.graph.initializer if tensor.HasField("raw_data"))
    matrices = [tensor for tensor in stored if sum(side > 1 for side in tensor.dims) > 1]
    if sum(map(_bytes_of, model.graph.initializer)) > MAX_FILE_BYTES:
        digest = hashlib.sha256()
        for tensor in matrices:
            digest.update(tensor.raw_data)
        name = digest.hexdigest()[:16] + WEIGHTS_SUFFIX
        with path.with_name(name).open("wb") as file:
            for tensor in matrices:
                set_external_data(tensor, name, file.tell(), file.write(tensor.raw_data))
                tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())


def _bytes_of(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
