"""A model as the device sees it: an ONNX file, and what is needed to run and to check it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

from .decoding import DECODERS
from .engines import ONNXRUNTIME, find_engine
from .inputs.preprocessing import Preprocessing
from .manifest import (
    OUTPUT_NAME,
    SELF_TEST_FOLDER,
    damaged_manifest,
    external_weights,
    file_sha256,
    inner_bundles,
    model_files,
    read_manifest,
    verified_file,
)

# The last for Python 3.8, which JetPack 5 has.
OLDEST_ONNXRUNTIME = "1.19"
# What a device needs of a manifest.
RUN_KEYS = {"model_file", "hashes", "precision", "preprocessing", "deployment", "cascade"}
RUN_KEYS |= {"outputs", "decoder", "labels", "gate", "thresholds", "gmacs_exported", "tiles"}
RUN_KEYS |= {"usual_size"}


@dataclass(frozen=True)
class Deployment:
    """How the file is meant to be run. The defaults describe a file for the CPU.

    `float_precision` is that of the layers that are not quantized. `tensorrt` and `onnxruntime`
    are the oldest versions that read the file. A `weakly_typed` file holds float32 and leaves half
    precision to the builder, which must keep `float32_layers` as they are. A `full_range` file is
    for ARM: its weights overflow the usual kernels of x86 without VNNI. A file from another tool
    may have a `fixed_batch` of one image.
    """

    engine: str = ONNXRUNTIME.name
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
        return find_engine(self.engine).on_gpu


class Deployable:
    """A manifest, read. Whatever runs a model, here or on a device, is given one of these.

    `files` say where those that the manifest names are, and `inner` models run before this one.
    """

    def __init__(
        self,
        name: str,
        manifest: dict[str, Any],
        files: Mapping[str, Path | str],
        inner: Sequence[Deployable] = (),
    ) -> None:
        self.name, self.inner = name, list(inner)
        self.manifest = {key: manifest[key] for key in manifest if key in RUN_KEYS}
        self.files = {each: Path(path) for each, path in files.items()}
        self.file = self.files[manifest["model_file"]]
        self.sha256: str = manifest["hashes"][manifest["model_file"]]
        self.precision: str = manifest["precision"]
        self.preprocessing = Preprocessing.from_dict(manifest["preprocessing"])
        self.deployment = Deployment(**manifest.get("deployment", {}))
        self.outputs: list[str] = manifest["outputs"]
        self.decoder = DECODERS[manifest["decoder"]](name, manifest)

    @classmethod
    def read(cls, bundle: Path, manifest: dict[str, Any]) -> Deployable:
        """Its files are checked. Those of the self-test are left out, as a device may lack them."""
        try:
            files = {name: verified_file(bundle, manifest, name) for name in model_files(manifest)}
            inner = [
                cls.read(each, read_manifest(each)) for each in inner_bundles(bundle, manifest)
            ]
            return cls(str(bundle), manifest, files, inner)
        except (LookupError, TypeError, ValueError) as error:
            raise damaged_manifest(bundle, error) from error

    @classmethod
    def of_file(
        cls, name: str, file: Path, precision: str, framing: Preprocessing, made: Deployment
    ) -> Deployable:
        """For a graph with no bundle around it, which is only to be run or timed."""
        own = {"model_file": file.name, "hashes": {file.name: file_sha256(file)}}
        how = {"precision": precision, "preprocessing": asdict(framing), "deployment": asdict(made)}
        ends = {"outputs": [OUTPUT_NAME], "decoder": "vector", "labels": []}
        files = {each.name: each for each in (file, *external_weights(file))}
        return cls(name, {**own, **how, **ends}, files)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Deployable:
        inner = [cls.from_record(each) for each in record["inner"]]
        return cls(record["name"], record["manifest"], record["files"], inner)

    def record(self) -> dict[str, Any]:
        """As a job takes it."""
        inner = [each.record() for each in self.inner]
        return {"name": self.name, "manifest": self.manifest, "files": self.files, "inner": inner}

    @property
    def parts(self) -> list[Deployable]:
        """In the order in which they run."""
        return [*self.inner, self]

    @property
    def usual_size(self) -> tuple[int, int]:
        """The width and height of an image like those that it was made with."""
        framing = self.preprocessing
        assumed = map(max, framing.size[::-1], framing.least_width_height)
        width, height = self.manifest.get("usual_size") or assumed
        return width, height

    @property
    def self_test(self) -> dict[str, Path]:
        """The stored inputs and outputs, by their own names."""
        return {Path(name).name: path for name, path in self.files.items() if _is_self_test(name)}

    def with_self_test(self) -> Deployable:
        """While it is still in its bundle."""
        names = filter(_is_self_test, self.manifest["hashes"])
        tests = {name: verified_file(self.file.parent, self.manifest, name) for name in names}
        inner = [each.with_self_test() for each in self.inner]
        return Deployable(self.name, self.manifest, {**self.files, **tests}, inner)

    def altered(self, **facts: Any) -> Deployable:
        return Deployable(self.name, {**self.manifest, **facts}, self.files, self.inner)

    def input_shape(self, batch_size: int) -> tuple[int, int, int, int]:
        return (batch_size, 3, *self.preprocessing.size)


def _is_self_test(name: str) -> bool:
    return name.startswith(f"{SELF_TEST_FOLDER}/")
