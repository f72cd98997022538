"""`drift`: whether new images differ from those that a bundle was made with."""

from collections.abc import Sequence
from typing import Unpack

from vitedge.api.shared.arguments import input_files
from vitedge.api.shared.flags import takes_options
from vitedge.api.shared.options import PathLike, ThreadOptions
from vitedge.api.shared.running import require_bundle
from vitedge.runtime.inference.drift import Drift
from vitedge.runtime.inference.predictor import Predictor


@takes_options
def drift(
    bundle: PathLike, images: PathLike | Sequence[PathLike], **options: Unpack[ThreadOptions]
) -> Drift:
    """The bundle must have been made with `reject_unknown`. For frames, see `Predictor.drift`."""
    folder = require_bundle(bundle)
    paths = input_files(images)
    return Predictor(folder, threads=options["threads"]).drift(paths)
