"""Where a model runs besides this Python: on emulated ARM boards, in C++, and as nvinfer would."""

import configparser
import os
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

VENV = Path(__file__).parents[1] / ".venv"
ARM_ROOT, CPP_PREFIX = VENV / "arm64", VENV / "cpp"
QEMU = shutil.which("qemu-aarch64-static")
# Each board's core, its part number, and what it has beyond NEON.
BOARDS = {
    "raspberry-pi-4": ("cortex-a72", "0xd08", ""),
    "raspberry-pi-5": ("cortex-a76", "0xd0b", "atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"),
}


def emulated_python(board, folder):
    """A script that starts the real aarch64 Python and ONNX Runtime, on that board's core."""
    core, part, features = BOARDS[board]
    processor = (
        "processor\t: {}\nBogoMIPS\t: 108.00\nFeatures\t: fp asimd evtstrm crc32 cpuid "
        f"{features}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n"
        f"CPU part\t: {part}\nCPU revision\t: 1\n\n"
    )
    # ONNX Runtime reads this, and crashes on the host's. QEMU looks for each path here first.
    (folder / "proc").mkdir(parents=True)
    (folder / "proc/cpuinfo").write_text("".join(map(processor.format, range(os.cpu_count()))))
    for name in ("lib", "usr"):
        (folder / name).symlink_to(ARM_ROOT / name)
    (script := folder / "python3").write_text(
        f"#!/bin/sh\nexport PYTHONHOME={ARM_ROOT}/usr PYTHONPATH={ARM_ROOT}/site\n"
        "unset OPENBLAS_CORETYPE PYTHONDONTWRITEBYTECODE\n"
        f'exec {QEMU} -cpu {core} -L {folder} -0 {script} {ARM_ROOT}/usr/bin/python3.11 "$@"\n'
    )
    script.chmod(0o755)
    return script


def build_cpp(pack):
    """As its README says, but with every warning an error. Give the command."""
    options = f"-DCMAKE_PREFIX_PATH={CPP_PREFIX}", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    for step in (["-S", ".", "-B", "build", *options], ["--build", "build"]):
        done = subprocess.run(["cmake", *step], cwd=pack, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return Path(pack, "build", "classify").resolve()


class Nvinfer:
    """What NVIDIA documents of the plugin, from a pack's files alone. OpenCV does the scaling."""

    def __init__(self, pack, kind="classifier"):
        config = configparser.ConfigParser()
        config.read(pack / "nvinfer.txt")
        self.keys = config["property"]
        self.labels = (pack / self.keys["labelfile-path"]).read_text().rstrip("\n").split(";")
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self.session = onnxruntime.InferenceSession(pack / "model.onnx", options)
        assert self.keys["network-type"] == {"classifier": "1", "segmentation": "2"}[kind]
        assert self.keys["maintain-aspect-ratio"] == "0"

    def probabilities(self, bgr):
        _, height, width = map(int, self.keys["infer-dims"].split(";"))
        filters = {"0": cv2.INTER_NEAREST, "1": cv2.INTER_LINEAR}
        chosen = filters[self.keys.get("scaling-filter", "0")]
        scaled = cv2.resize(bgr, (width, height), interpolation=chosen)
        levels = {"0": scaled[:, :, ::-1], "1": scaled}[self.keys["model-color-format"]]
        offsets = np.array(self.keys["offsets"].split(";"), float)
        pixels = float(self.keys["net-scale-factor"]) * (levels - offsets)
        planes = pixels.transpose(2, 0, 1)[None].astype(np.float32)
        # Its parser reads every output as the chances of some attribute, so there may be only one.
        [found] = self.session.run(None, {"pixels": planes})
        return found[0]

    def label(self, bgr):
        chances = self.probabilities(bgr)
        assert len(chances) == len(self.labels)
        is_given = chances.max() > float(self.keys["classifier-threshold"])
        return self.labels[chances.argmax()] if is_given else None
