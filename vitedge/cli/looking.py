"""The commands that describe a model, a run or a machine."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import vitedge
from vitedge import defaults
from vitedge.cli import options, output


def inspect(
    model: options.Model,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="Images to run it on. They need no labels.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where to write a page, and its figures as JSON.")
    ] = None,
    limit: Annotated[
        int, Option(metavar="N", help="How many images to draw.")
    ] = defaults.INSPECTED_IMAGES,
    no_images: options.NoImages = False,
    weights: options.Weights = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's size and blocks, and look inside it."""
    found = vitedge.inspect_model(
        model, weights=weights, data=data, out=out, limit=limit, images=not no_images
    )
    output.show_inspection(found, out, as_json)


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, or results files.")],
    out: Annotated[
        Path, Option(metavar="FILE", help="Ending in .html, .md, .csv, .json, .png or .svg.")
    ],
    no_images: options.NoImages = False,
) -> None:
    """Compare finished runs, or write one in another format."""
    output.show_written(vitedge.write_report(runs, out, images=not no_images))


def recipes(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="Print this one, to start your own from.")
    ] = None,
) -> None:
    """List the recipes that ship with vitedge."""
    output.show_recipes(name)


def doctor(
    device: options.Device = None,
    device_python: options.DevicePython = None,
    as_json: options.Json = False,
) -> None:
    """Show what is installed, which targets work, and how to mend the rest."""
    output.show_diagnosis(vitedge.doctor(device=device, device_python=device_python), as_json)
