"""`predict`: what the bundle's own script does, from Python."""

from collections.abc import Iterator, Sequence

from vitedge.api.arguments import PathLike, as_path, check_counts
from vitedge.errors import InputError
from vitedge.models.names import find_bundle
from vitedge.runtime.prediction import Prediction, predict_files


def predict(
    bundle: PathLike, images: PathLike | Sequence[PathLike], *, threads: int | None = None
) -> Iterator[Prediction]:
    """Classify image files, and the images in folders, one at a time."""
    check_counts(threads=threads)
    folder = find_bundle(bundle)
    if not folder:
        raise InputError(
            f"{bundle} is not a bundle: it has no manifest.json. Give the `bundle` folder of a "
            "run, or make one with `vitedge export MODEL --out DIR`."
        )
    paths = [images] if isinstance(images, PathLike) else images
    return predict_files(folder, [as_path(path) for path in paths], threads)
