"""`vitedge predict`."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument

import vitedge
from vitedge.api.shared.options import PredictOptions
from vitedge.cli.arguments import Bundle, Json, with_flags


@with_flags
def predict(
    bundle: Bundle,
    images: Annotated[list[Path], Argument(metavar="FILE_OR_DIR...", help="What to classify.")],
    as_json: Json = False,
    **options: Unpack[PredictOptions],
) -> None:
    """Classify images or clips with a bundle: a line for each image, frame and clip."""
    for prediction in vitedge.predict(bundle, images, **options):
        print(prediction.as_line(as_json), flush=True)
