"""What the stand-ins share. Their "engine" is the ONNX file, which they run on the CPU."""

import json
import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
VERSION = tuple(map(int, os.environ["TRT_VERSION"].split(".")))


def capture(name):
    return Path(os.environ["CAPTURES"], name).read_text()


def record(**event):
    with open(os.environ["EVENTS"], "a") as file:
        print(json.dumps(event), file=file)


def layer_info():
    return capture(f"exportLayerInfo_{'8.x_int8' if VERSION < (10,) else '10.16'}.json")


def load(plan):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(bytes(plan), options)


def run(session, pixels):
    sign, names = -1 if os.environ.get("TRT_WRONG") else 1, [x.name for x in session.get_outputs()]
    return {name: sign * x for name, x in zip(names, session.run(None, {"pixels": pixels}))}
