"""Streaming preprocessed batches, so that memory does not grow with the number of images."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.runtime.inputs.prefetch import prefetch
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.progress import track


def batches(
    images: Sequence[ImageFile], preprocessing: Preprocessing, batch_size: int, description: str
) -> Iterator[np.ndarray]:
    """Batches in order, the last one short. The next decodes while the caller works on this one."""
    loaded = prefetch(preprocessing.load, (image.path for image in images), spare=batch_size)
    for _ in track(range(0, len(images), batch_size), description):
        yield np.stack(list(islice(loaded, batch_size)))
