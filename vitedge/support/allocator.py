"""Letting the C library reuse the memory of large tensors."""

import ctypes
import platform

# glibc's numbers for the two options.
TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
LARGEST_REUSED_BYTES = 2**25
MAX_IDLE_BYTES = 2**29


def keep_freed_memory() -> None:
    """glibc hands each one back to the system, and then has to fault every page in again.

    On a CPU that is a quarter of a ViT's time, and half of a CNN's.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, LARGEST_REUSED_BYTES)
        ctypes.CDLL(None).mallopt(TRIM_THRESHOLD, MAX_IDLE_BYTES)
