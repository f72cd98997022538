"""The one cache. It saves time and never changes a result, so any of it may be deleted.

A key holds all of a result's inputs, vitedge's source and its libraries' versions. Each entry
starts with its checksum, and one that is damaged counts as absent.
"""

import hashlib
import io
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image
from pydantic import TypeAdapter, ValidationError

from vitedge.runtime.cache import cache_folder, cache_root, is_marked, marked
from vitedge.runtime.manifest import content_key
from vitedge.support.files import staged
from vitedge.support.messages import log

PACKAGE = Path(__file__).parents[1]
Value = TypeVar("Value")
# The folders under the root. The runtime writes the last three.
SECTIONS = {
    "features": "what a model's head reads, for each image",
    "scores": "a file's answers on the test images",
    "search": "latencies, rankings and trials of searches",
    "teacher": "a teacher's outputs, until its training ends",
    "frames": "frames taken from clips",
    "defects": "synthetic defects, painted on good parts",
    "datasets": "images of data sets that were given from Python, and masks that were drawn",
    "engines": "TensorRT engines",
    "files": "models that --device copied here",
    "runtimes": "the code that --device copied here",
}
CHECKSUM_BYTES = 32


def runtime_sources() -> dict[str, str]:
    """The text of each module, by its path within `runtime/`."""
    return _sources(PACKAGE / "runtime")


@cache
def source_digest() -> str:
    """In the key of every stored result. Unlike a version number, it cannot be forgotten."""
    return content_key(_sources(PACKAGE))


def package_versions() -> dict[str, str]:
    """Of the libraries that results depend on."""
    names = "torch", "timm", "transformers", "onnx", "onnxruntime", "numpy", "Pillow"
    return {name: found for name in names if (found := installed_version(name))}


@cache
def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _sources(folder: Path) -> dict[str, str]:
    files = sorted(folder.rglob("*.py"))
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in files}


class Cache:
    """The entries that follow from `inputs`, each under a name of the caller's."""

    def __init__(self, section: str, *inputs: object) -> None:
        assert section in SECTIONS
        key = content_key(source_digest(), package_versions(), inputs)
        self.folder, self._is_writable = cache_root() / section / key, True

    def get(self, name: str) -> bytes | None:
        try:
            entry = (self.folder / name).read_bytes()
        except OSError:
            return None
        checksum, content = entry[:CHECKSUM_BYTES], entry[CHECKSUM_BYTES:]
        return content if hashlib.sha256(content).digest() == checksum else None

    def put(self, name: str, content: bytes) -> None:
        if not self._is_writable:
            return
        try:
            with staged(marked(self.folder) / name) as staging:
                staging.write_bytes(hashlib.sha256(content).digest() + content)
        except OSError as error:
            self._is_writable = False
            log.warning(
                "Results are not being cached in %s (%s). Set VITEDGE_CACHE to another folder.",
                *(cache_root(), error.strerror),
            )


def cached(stage: str, inputs: object, kind: Any, compute: Callable[[], Value]) -> Value:
    """One stage of a search, so that a stopped or repeated search goes on from it."""
    cache, adapter = Cache("search", stage, inputs), TypeAdapter[Value](kind)
    if entry := cache.get(stage):
        # A trial that overflowed has null for its figures.
        with suppress(ValidationError):
            return adapter.validate_json(entry)
    value = compute()
    cache.put(stage, adapter.dump_json(value))
    return value


def section_entries(section: str) -> list[Path]:
    """Those that prove to be vitedge's own."""
    return list(filter(is_marked, (cache_root() / section).glob("*")))


def stored_image(picture: Image.Image) -> Path:
    picture.save(encoded := io.BytesIO(), "png", compress_level=1)
    png = encoded.getvalue()
    path = cache_folder("datasets") / f"{hashlib.sha256(png).hexdigest()[:16]}.png"
    if not (path.is_file() and path.read_bytes() == png):
        with staged(path) as staging:
            staging.write_bytes(png)
    return path
