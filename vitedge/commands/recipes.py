"""`recipes`: the presets that ship with vitedge."""

from vitedge.support.settings import find_file, presets, read_yaml


def list_recipes() -> dict[str, str]:
    """Each shipped recipe's name and description."""
    return {name: read_yaml(path)["description"] for name, path in presets("recipes").items()}


def recipe_text(name: str) -> str:
    return find_file("recipes", name).read_text(encoding="utf-8", errors="replace")


def recipes_command(name: str | None) -> None:
    if name:
        print(recipe_text(name), end="")
        return
    for recipe, description in list_recipes().items():
        print(f"{recipe:12}{description}")
