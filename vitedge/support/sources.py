"""vitedge's own source code: to copy the runtime, and to tell one build from another."""

from functools import cache
from importlib import metadata
from pathlib import Path

from vitedge.runtime.hashing import content_key

PACKAGE = Path(__file__).parents[1]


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
