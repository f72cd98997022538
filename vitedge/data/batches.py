"""Streaming preprocessed batches, so that memory does not grow with the number of images."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.progress import track
from vitedge.runtime.preprocessing import Preprocessing


def batches(
    images: Sequence[ImageFile], preprocessing: Preprocessing, batch_size: int, description: str
) -> Iterator[np.ndarray]:
    """Batches in order, the last one short. The next decodes while the caller works on this one."""

    def load(start: int) -> np.ndarray:
        chosen = images[start : start + batch_size]
        return np.stack([preprocessing.load(image.path) for image in chosen])

    if not images:
        return
    with ThreadPoolExecutor(1) as decoder:
        upcoming = decoder.submit(load, 0)
        for start in track(range(0, len(images), batch_size), description):
            batch = upcoming.result()
            if start + batch_size < len(images):
                upcoming = decoder.submit(load, start + batch_size)
            yield batch
