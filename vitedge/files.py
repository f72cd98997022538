"""Writing outputs so that a half-written one never carries its final name."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A free path beside `destination`. What the block writes there is renamed into place."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    staging = destination.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        yield staging
        staging.replace(destination)
    finally:
        if staging.is_dir():
            shutil.rmtree(staging)
        staging.unlink(missing_ok=True)


def write_text(destination: Path, text: str) -> None:
    with staged(destination) as staging:
        staging.write_text(text, encoding="utf-8")


def cache_root() -> Path:
    return Path(os.environ.get("VITEDGE_CACHE") or user_cache_path("vitedge"))


def content_key(*parts: object) -> str:
    """A name for everything that a result depends on."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
