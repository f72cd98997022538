"""`drift`: whether new images differ from those that a bundle was made with."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Unpack

from vitedge.commands.arguments import input_files, require_bundle
from vitedge.commands.options import PathLike, ThreadOptions, takes_options
from vitedge.runtime.drift import Drift
from vitedge.runtime.predictor import Predictor


@takes_options
def drift(
    bundle: PathLike, images: PathLike | Sequence[PathLike], **options: Unpack[ThreadOptions]
) -> Drift:
    """The bundle must have been made with `reject_unknown`. For frames, see `Predictor.drift`."""
    folder = require_bundle(bundle)
    paths = input_files(images)
    return Predictor(folder, threads=options["threads"]).drift(paths)


def drift_command(as_json: bool, **given: Any) -> bool:
    found = drift(**given)
    print(json.dumps(asdict(found)) if as_json else found)
    return found.drifted
