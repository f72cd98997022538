"""`vitedge doctor`."""

from typing import Unpack

import vitedge
from vitedge.api.shared.options import DeviceOptions
from vitedge.cli.arguments import Json, with_flags
from vitedge.cli.output import print_json


@with_flags
def doctor(as_json: Json = False, **options: Unpack[DeviceOptions]) -> None:
    """Show what is installed, which targets work, and how to mend the rest."""
    (print_json if as_json else _print_diagnosis)(vitedge.doctor(**options))


def _print_diagnosis(found: "vitedge.Diagnosis") -> None:
    from vitedge.report.cells import describe_board
    from vitedge.report.terminal import print_text

    features = f" ({', '.join(found.features)})" if found.features else ""
    present = [f"{name} {version}" for name, version in found.packages.items() if version]
    absent = [name for name, version in found.packages.items() if not version]
    print_text(f"{found.host or 'This machine'}: {found.system}, {found.cpu}{features}.")
    if found.board:
        print_text(describe_board(found.board, found.temperature_c))
    print_text(
        f"Python {found.python}.",
        f"Installed: {', '.join(present) or 'nothing'}. Absent: {', '.join(absent) or 'nothing'}.",
        f"Cache: {found.cache}, with {found.free_gb:.1f} GB free.",
    )
    alike: dict[tuple[bool, str], list[str]] = {}
    for target in found.targets:
        alike.setdefault((target.works, target.detail), []).append(target.name)
    for (works, detail), names in alike.items():
        heading = "Works" if works else "Does not work"
        print_text("", f"{heading}: {', '.join(names)}", f"  {detail}")
