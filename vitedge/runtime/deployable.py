"""A model as the device sees it: an ONNX file, and what is needed to run and to check it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .errors import InputError, first_line
from .gate import Gate
from .inputs.preprocessing import Preprocessing
from .manifest import (
    MANIFEST_FILE,
    MODEL_FILE,
    NOVELTY_NAME,
    SELF_TEST_FOLDER,
    output_name,
    quick_bundle,
    read_manifest,
    verified_file,
    verified_model,
)
from .output_kinds import CLASSES

CPU_ENGINE, OPENVINO = "onnxruntime", "openvino"
# The last for Python 3.8, which JetPack 5 has.
OLDEST_ONNXRUNTIME = "1.19"
CPU_ENGINES = CPU_ENGINE, OPENVINO


@dataclass(frozen=True)
class Deployment:
    """How the file is meant to be run. The defaults describe a file for the CPU.

    `float_precision` is that of the layers that are not quantized. `tensorrt` and `onnxruntime`
    are the oldest versions that read the file. A `weakly_typed` file holds float32 and leaves half
    precision to the builder, which must keep `float32_layers` as they are. A `full_range` file is
    for ARM: its weights overflow the usual kernels of x86 without VNNI. A file from another tool
    may have a `fixed_batch` of one image.
    """

    engine: str = CPU_ENGINE
    float_precision: str = "fp32"
    tensorrt: str | None = None
    weakly_typed: bool = False
    float32_layers: list[str] = field(default_factory=list)
    full_range: bool = False
    fixed_batch: bool = False
    onnxruntime: str = OLDEST_ONNXRUNTIME

    def keeping_in_float32(self, layers: list[str]) -> Deployment:
        """Only a builder that chooses the precision itself has to be told."""
        if not self.leaves_halves_to_builder:
            return self
        return replace(self, float32_layers=[*self.float32_layers, *layers])

    @property
    def leaves_halves_to_builder(self) -> bool:
        """Only TensorRT 8 to 10 allow that."""
        return self.weakly_typed and self.float_precision != "fp32"

    @property
    def for_gpu(self) -> bool:
        return self.engine not in CPU_ENGINES


@dataclass(frozen=True)
class Cascade:
    """`quick` runs first. Its answer stands if its confidence is at least `threshold`."""

    quick: Deployable
    threshold: float


@dataclass(frozen=True)
class Deployable:
    """`self_test` maps the names of the stored inputs and outputs to their files.

    With a `cascade` it is the last stage, and `gate` is for the answers of both. `thresholds` are
    the chances from which a multi-label model gives each label.
    """

    name: str
    file: Path
    sha256: str
    precision: str
    preprocessing: Preprocessing
    deployment: Deployment
    self_test: dict[str, Path]
    gate: Gate | None = None
    cascade: Cascade | None = None
    output_kind: str = CLASSES
    thresholds: list[float] | None = None
    rejects_unknown: bool = False

    @property
    def output_names(self) -> list[str]:
        return [output_name(self.output_kind), *([NOVELTY_NAME] if self.rejects_unknown else [])]

    @property
    def stages(self) -> list[Deployable]:
        """In the order in which they run."""
        return [self.cascade.quick, self] if self.cascade else [self]

    def input_shape(self, batch_size: int) -> tuple[int, int, int, int]:
        return (batch_size, 3, *self.preprocessing.size)

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Deployable:
        cascade = record["cascade"]
        return cls(
            record["name"],
            Path(record["file"]),
            record["sha256"],
            record["precision"],
            Preprocessing.from_dict(record["preprocessing"]),
            Deployment(**record["deployment"]),
            {name: Path(path) for name, path in record["self_test"].items()},
            record["gate"] and Gate.from_dict(record["gate"]),
            cascade and Cascade(cls.from_dict(cascade["quick"]), cascade["threshold"]),
            record["output_kind"],
            record["thresholds"],
            record["rejects_unknown"],
        )


def self_test_files(bundle: Path, hashes: dict[str, str]) -> dict[str, Path]:
    names = [name for name in hashes if name.startswith(f"{SELF_TEST_FOLDER}/")]
    return {Path(name).name: verified_file(bundle, {"hashes": hashes}, name) for name in names}


def from_bundle(bundle: Path, manifest: dict[str, Any]) -> Deployable:
    """The self-test's files are left out, as a device need not keep them."""
    try:
        record, cascade = manifest.get("cascade"), None
        if record:
            quick = quick_bundle(bundle, manifest)
            cascade = Cascade(from_bundle(quick, read_manifest(quick)), float(record["threshold"]))
        gate = manifest.get("gate")
        return Deployable(
            str(bundle),
            verified_model(bundle, manifest),
            manifest["hashes"][MODEL_FILE],
            manifest["precision"],
            Preprocessing.from_dict(manifest["preprocessing"]),
            Deployment(**manifest.get("deployment", {})),
            {},
            Gate.from_dict(gate) if gate else None,
            cascade,
            manifest.get("output_kind", CLASSES),
            manifest.get("thresholds"),
            "familiar" in manifest,
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{bundle / MANIFEST_FILE} is damaged ({first_line(error)}). "
            "Copy or make the bundle again."
        ) from error
