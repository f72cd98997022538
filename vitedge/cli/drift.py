"""`vitedge drift`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument, Exit

import vitedge
from vitedge.api.shared.options import ThreadOptions
from vitedge.cli.arguments import Bundle, Json, with_flags


@with_flags
def drift(
    bundle: Bundle,
    images: Annotated[list[Path], Argument(metavar="FILE_OR_DIR...", help="About 100, or more.")],
    as_json: Json = False,
    **options: Unpack[ThreadOptions],
) -> None:
    """Say whether new images differ from those that a bundle was made with; exit 3 if so."""
    from vitedge.runtime.inference.drift import DRIFTED

    found = vitedge.drift(bundle, images, **options)
    print(json.dumps(asdict(found)) if as_json else found)
    if found.drifted:
        raise Exit(DRIFTED)
