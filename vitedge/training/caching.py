"""Tensors that took a network to compute, kept on disk with a file for each image."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from vitedge.files import staged
from vitedge.progress import log


class TensorCache:
    """With no folder, nothing is kept. What cannot be read or written is only computed again."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._is_writable = folder, True

    def get(self, name: str) -> dict[str, Tensor] | None:
        try:
            return load((self._folder / name).read_bytes()) if self._folder else None
        except (OSError, SafetensorError):
            return None

    def put(self, name: str, tensors: dict[str, Tensor]) -> None:
        if not self._folder or not self._is_writable:
            return
        try:
            with staged(self._folder / name) as staging:
                staging.write_bytes(save({key: tensors[key].contiguous() for key in tensors}))
        except OSError as error:
            self._is_writable = False
            log.warning("Nothing more is cached in %s (%s).", self._folder, error.strerror)
