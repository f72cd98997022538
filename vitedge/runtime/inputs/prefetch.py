"""Decoding ahead of the model, so that a fast one is not kept waiting."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable, Iterable, Iterator, TypeVar

from ..machine import available_cores

Item = TypeVar("Item")
Made = TypeVar("Made")
# Each holds a whole decoded photo.
MAX_WORKERS = 8


def prefetch(make: Callable[[Item], Made], items: Iterable[Item], spare: int = 0) -> Iterator[Made]:
    """`map`, in threads. At most two for each thread, and `spare` more, are made before their turn.

    Pillow, PyAV and hashlib all let other threads run while they work.
    """
    workers = min(available_cores(), MAX_WORKERS)
    waiting: deque[Future[Made]] = deque()
    with ThreadPoolExecutor(workers) as threads:
        try:
            for item in items:
                waiting.append(threads.submit(make, item))
                if len(waiting) > 2 * workers + spare:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            for unwanted in waiting:
                unwanted.cancel()
