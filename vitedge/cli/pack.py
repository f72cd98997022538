"""`vitedge pack`."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Option

import vitedge
from vitedge.api.shared.options import PackOptions
from vitedge.cli.arguments import Bundle, Json, with_flags
from vitedge.cli.output import print_json
from vitedge.support.errors import printable


@with_flags
def pack(
    bundle: Bundle,
    kind: Annotated[
        str, Option("--for", metavar="python|cpp|deepstream", help="What will run it.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder to write.")],
    as_json: Json = False,
    **options: Unpack[PackOptions],
) -> None:
    """Write just what a device needs of a bundle, or of a run's bundle."""
    made = vitedge.pack(bundle, kind, out, **options)
    if as_json:
        return print_json(made)
    print(printable(f"Packed {made.bundle} into {made.folder}: {made.size_mb:.1f} MB."))
    return print(made.next_step)
