"""What a page that is sent on may hold: nothing that names the user's files, folders or machines.

Its private twin has all of that, and the pictures.
"""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from vitedge.measure.comparison import Comparison
from vitedge.measure.results import Results, Variant
from vitedge.models.card import public_name
from vitedge.runtime.inputs.files import INPUT_SUFFIXES
from vitedge.runtime.manifest import content_key

# The flags that take a path or a host. Some also take a name, which is no secret.
PLACES = "data", "calibration", "out", "weights", "labels", "training", "device", "device-python"
NAMES_OR_PLACES = "recipe", "baseline", "student"
HIDDEN_FILE, HIDDEN_FOLDER = "[file]", "[folder]"
_ENDING = "|".join(map(re.escape, (*INPUT_SUFFIXES, ".csv", ".tsv", ".json", ".jsonl")))
_FILE = rf"(?i:{_ENDING})\b"
_REST = r"[^\s,;]*[^\s,;.:)]"
Found = TypeVar("Found", Results, Comparison)


def private_twin(page: Path) -> Path:
    return page.with_suffix(f".private{page.suffix}")


class Censor:
    """It knows the user's paths from the `command` that they ran, which need not be stored."""

    def __init__(self, command: str | None, variants: Sequence[Variant]) -> None:
        # A bundle keeps the name of its weights only if that is no path.
        self._public = {x.source for x in variants if x.source == public_name(x.source or "")}
        self._words, self._variables = _words_of(command or ""), dict[int, str]()
        for at, word in enumerate(self._words[2:], start=2):
            flag = self._words[at - 1].removeprefix("--")
            is_model = not any(each.startswith("--") for each in self._words[: at + 1])
            is_named = flag in NAMES_OR_PLACES and re.search(r"[/\\=]|\.(ya?ml|onnx)$", word)
            if (is_model or is_named or flag in PLACES) and word not in self._public:
                name = "MODEL" if is_model else flag.upper().replace("-", "_")
                earlier = sum(
                    each.rstrip("0123456789") == name for each in self._variables.values()
                )
                self._variables[at] = f"{name}{earlier + 1}" if earlier else name

    @property
    def command(self) -> str | None:
        """With a shell variable for each path, so that it still runs once those are set."""
        names = self._variables
        words = (
            f'"${names[at]}"' if at in names else shlex.quote(x) for at, x in enumerate(self._words)
        )
        return " ".join(words) or None

    def text(self, said: str) -> str:
        places = {self._words[at].rstrip("/"): name for at, name in self._variables.items()}
        for place in sorted(filter(None, places), key=len, reverse=True):
            start = rf"(?<![\w./-]){re.escape(place)}"
            said = re.sub(rf"{start}/.*?{_FILE}", HIDDEN_FILE, said)
            # A folder that is named by a plain word cannot be told from prose.
            below = rf"/{_REST}" if place.isalpha() else rf"(/{_REST})?(?![\w-])"
            said = re.sub(start + below, f"${places[place]}", said)
        said = re.sub(rf"(?<![\w'`])(?:~|\.\.?|[A-Z]:)?[/\\]\w.*?{_FILE}", HIDDEN_FILE, said)
        said = re.sub(rf"\S*[/\\]\S*{_FILE}", HIDDEN_FILE, said)
        return re.sub(rf"(?<![\w'`])(?:~|\.\.?|[A-Z]:)?[/\\]{_REST}", HIDDEN_FOLDER, said)

    def model(self, name: str) -> str:
        return name if name in self._public else public_name(f"./{name}")

    def variant(self, given: Variant) -> Variant:
        variant = given.model_copy(deep=True)
        variant.rename_sources(public_name)
        variant.note = variant.note and self.text(variant.note)
        if variant.built_engine:
            variant.built_engine.path = "in the device's cache"
        analysis = variant.analysis
        named: list[Any] = [*variant.mistakes, *variant.caught, *variant.segmented]
        for each in named + (analysis.flips + analysis.token_maps if analysis else []):
            each.file = ""
        return variant

    def cleaned(self, found: Found, **changes: Any) -> Found:
        """With those `changes`, and the fields that a run and a comparison share made public."""
        # Two hosts must still differ, as their times are never set side by side.
        where = found.conditions
        host = where.host and f"the device {content_key(where.host)[:4]}"
        shared = {
            "command": self.command,
            "warnings": [*map(self.text, found.warnings)],
            "conditions": where.model_copy(update={"host": host}),
        }
        return found.model_copy(update=shared | changes)


def public(results: Results) -> Results:
    censor = Censor(results.command, results.variants)
    data = results.data and results.data.model_copy(update={"description": "", "source": None})
    variants = [*map(censor.variant, results.variants)]
    return censor.cleaned(results, model=censor.model(results.model), variants=variants, data=data)


def _words_of(command: str) -> list[str]:
    try:
        return shlex.split(command, comments=True)
    except ValueError:  # it was edited
        return []
