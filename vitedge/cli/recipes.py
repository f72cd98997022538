"""`vitedge recipes`."""

from typing import Annotated

from typer import Argument

import vitedge


def recipes(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="Print this one, to start your own from.")
    ] = None,
) -> None:
    """List the recipes that ship with vitedge."""
    from vitedge.api.recipes import recipe_text

    if name:
        print(recipe_text(name), end="")
        return
    for recipe, description in vitedge.list_recipes().items():
        print(f"{recipe:12}{description}")
