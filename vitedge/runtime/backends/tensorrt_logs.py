"""Reading what TensorRT and trtexec write: logs, times, profiles, outputs and layers."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Any

import numpy as np

from ..manifest import NOVELTY_NAME

MAX_LINES = 8
LONGEST_LINE = 300
_TAGGED = re.compile(r"(?:\[[\d/:-]+\] )?(?:\[TRT\] )?\[([EFWIV])\] ?(?:\[TRT\] )?(.*)")
# Said after every failure, whatever its cause.
_AFTERMATH = re.compile(
    r"--- (Begin|End) node|^(input|output): |Engine could not be created|Building engine failed"
    r"|Failed to create engine from|Engine set up failed|Parsing model failed|Failed to parse onnx"
)
_PRECISIONS = {
    "int8": "int8",
    "fp8": "fp8",
    "bf16": "bf16|bfloat",
    "fp16": "fp16|half",
    "fp32": "fp32|float",
}


def version_in(log: str) -> str | None:
    """trtexec's tag is v8502 for 8.5.2, and v100300 for 10.3.0."""
    tag = re.search(r"\[TensorRT v(?:(\d\d)(\d\d)|(\d)(\d))(\d\d)\]", log)
    return tag and ".".join(str(int(part)) for part in tag.groups() if part)


def passed(log: str) -> bool:
    """A crash leaves no verdict, and so has not passed."""
    return bool(re.search(r"^&&&& PASSED", log, re.MULTILINE))


def useful_lines(log: str) -> list[str]:
    """The errors, with the untagged lines after them, where the cause often is."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    found, in_error = [], False
    for line in lines:
        tagged = _TAGGED.match(line)
        if tagged or line.startswith("&&&&"):
            in_error = bool(tagged and tagged.group(1) in "EF")
        text = tagged.group(2) if tagged else line
        if (in_error or "No importer registered" in text) and not _AFTERMATH.search(text):
            found.append(text)
    chosen = list(dict.fromkeys(found))[:MAX_LINES] or lines[-MAX_LINES:]
    return [line[:LONGEST_LINE] for line in chosen]


def gpu_bytes_in(log: str) -> int | None:
    """What TensorRT held on the GPU once the engine and its context were loaded."""
    totals = re.findall(r"TensorRT-managed allocation .* GPU (\d+) \(MiB\)", log)
    return int(totals[-1]) << 20 if totals else None


def latencies_in(times: str) -> list[float]:
    """From --exportTimes: each run's milliseconds, with the copies to and from the GPU."""
    return [run["latencyMs"] for run in json.loads(times)]


def slowest_layers(profile: str) -> list[tuple[str, float]]:
    """From --exportProfile: names and median milliseconds. It is not JSON if a name has quotes."""
    layers = re.findall(r'"name" : "(.*)", "timeMs".*"medianMs" : ([^,]+),', profile)
    return sorted(((name, float(time)) for name, time in layers), key=lambda layer: -layer[1])


def outputs_in(exported: str) -> list[np.ndarray]:
    """From --exportOutput, which spells what is not finite as C does. Any novelty comes last."""
    spelled = re.sub(r"-?\bnan\b", "NaN", re.sub(r"\binf\b", "Infinity", exported))
    outputs = sorted(json.loads(spelled), key=lambda output: output["name"] == NOVELTY_NAME)
    shapes = ([int(size) for size in output["dimensions"].split("x")] for output in outputs)
    return [np.array(x["values"], np.float32).reshape(shape) for x, shape in zip(outputs, shapes)]


def summarise_layers(layer_info: str) -> dict[str, Any]:
    """How many layers read each precision, and how many are fused attention kernels.

    The latter is unknown if TensorRT made whole blocks into one opaque layer, as version 8 does.
    """
    layers = json.loads(layer_info, strict=False)["Layers"]
    described = [layer if isinstance(layer, dict) else {"Name": layer} for layer in layers]
    names = [f"{layer.get('Name')} {layer.get('TacticName')}".lower() for layer in described]
    precisions = dict(Counter(map(_precision_of, described)))
    fused, is_opaque = sum("mha" in x for x in names), any("foreignnode" in x for x in names)
    return {"layers": precisions, "fused_attention": fused or (None if is_opaque else 0)}


def _precision_of(layer: dict[str, Any]) -> str:
    """That of its narrowest input."""
    inputs = layer.get("Inputs", [])
    types = " ".join(str(each.get("Datatype") or each.get("Format/Datatype")) for each in inputs)
    for precision, spellings in _PRECISIONS.items():
        if re.search(spellings, types, re.IGNORECASE):
            return precision
    return "other"
