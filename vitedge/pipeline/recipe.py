"""A recipe: which passes to run, in order, and how to calibrate them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field

from vitedge.deploy.targets import Target
from vitedge.models.model import Model
from vitedge.models.network import Structure
from vitedge.passes import PASSES
from vitedge.passes.base import Pass
from vitedge.passes.calibration import Calibration
from vitedge.support.messages import InputError, encodable, suggestion
from vitedge.support.settings import Settings, find_file, parse, read_yaml
from vitedge.training.problem import Problem

FORMAT_VERSION = 2
MAX_PASSES = 100


class _CascadeFile(Settings):
    threshold: float = Field(ge=0, le=1, strict=True)
    passed_on: float | None = Field(None, ge=0, le=1, strict=True)
    calibration: Any = None
    passes: list[Any] = Field(min_length=1, max_length=MAX_PASSES)


class _RecipeFile(Settings):
    format_version: int = Field(FORMAT_VERSION, ge=1)
    name: str | None = Field(None, min_length=1, max_length=100)
    description: str | None = None
    calibration: Any = "default"
    passes: list[Any] = Field(max_length=MAX_PASSES)
    cascade: _CascadeFile | None = None


@dataclass(frozen=True)
class QuickStage:
    """Its `recipe` starts from the original too. `passed_on` is the share that a search saw."""

    recipe: "Recipe"
    threshold: float
    passed_on: float | None = None

    def record(self) -> dict[str, Any]:
        own = self.recipe.record()
        found = {"threshold": self.threshold, "passed_on": self.passed_on}
        return found | {key: own[key] for key in ("calibration", "passes")}


@dataclass(frozen=True)
class Recipe:
    """With a `quick` stage it makes a cascade, whose last stage comes of its own `passes`."""

    name: str
    passes: tuple[Pass, ...] = ()
    calibration: Calibration = field(default_factory=Calibration)
    quick: QuickStage | None = None

    @property
    def all_passes(self) -> tuple[Pass, ...]:
        """Those of a quick stage too."""
        return (*self.passes, *(self.quick.recipe.passes if self.quick else ()))

    @property
    def reads_labels(self) -> bool:
        return any(step.reads_labels for step in self.all_passes)

    @property
    def judging_images(self) -> int:
        """0 unless one of its passes searches."""
        return max((step.judging_images for step in self.all_passes), default=0)

    def check(self, model: Model) -> None:
        """Refuse, before any work, a pass that this model cannot take."""
        source = model.card.source.name
        if self.quick:
            self.quick.recipe.check(model)
        if model.scheme and self.passes:
            raise InputError(
                f"This bundle of {source} is already quantized, so it takes no more passes. Start "
                "from the original, or from `vitedge export BUNDLE --precision fp32`."
            )
        structure: Structure = model.network.structure
        for step in self.passes:
            try:
                if other := step.replacement(model):
                    model = other
                    structure = other.network.structure
                    source = other.card.source.name
                    model.check_exportable()
                size, structure = structure.image_size, step.check(structure)
                if structure.image_size != size:
                    model.network.check_size(structure.image_size)
            except InputError as error:
                raise InputError(
                    f"The recipe '{self.name}' cannot run `{step.name}` on {source}: {error}"
                ) from error

    def check_target(self, target: Target) -> None:
        for step in self.all_passes:
            step.check_target(target)

    def check_problem(self, model: Model, problem: Problem) -> None:
        """Refuse, before any work, labelled images that it cannot use."""
        for step in self.all_passes:
            step.check_problem(model, problem)
        if self.quick:
            model.card.require("confidence", "A cascade")

    def with_each_stage(self, change: Callable[["Recipe"], "Recipe"]) -> "Recipe":
        quick = self.quick and replace(self.quick, recipe=change(self.quick.recipe))
        return replace(change(replace(self, quick=None)), quick=quick)

    def record(self) -> dict[str, Any]:
        """Everything spelled out, so that it means the same when presets or defaults change."""
        return {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "calibration": self.calibration.model_dump(mode="json"),
            "passes": [step.record() for step in self.passes],
            **({"cascade": self.quick.record()} if self.quick else {}),
        }


def from_record(record: dict[str, Any]) -> Recipe:
    """The inverse of `Recipe.record`, for a recipe with no cascade."""
    name = record["name"]
    passes = tuple(_parse_pass(entry, name) for entry in record["passes"])
    return Recipe(name, passes, load_calibration(record["calibration"]))


def as_yaml(record: dict[str, Any]) -> str:
    return yaml.safe_dump(record, sort_keys=False, default_flow_style=None, width=100)


def load_recipe(name: str | Path) -> Recipe:
    path = find_file("recipes", str(name))
    values = read_yaml(path)
    version = values.get("format_version") if isinstance(values, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade vitedge."
        )
    file = parse(_RecipeFile, values, str(path))
    name, calibration = file.name or encodable(path.stem), load_calibration(file.calibration, path)
    cascade = None
    if given := file.cascade:
        own = (
            calibration if given.calibration is None else load_calibration(given.calibration, path)
        )
        quick = Recipe(name, _parse_passes(given.passes, f"{path}, cascade"), own)
        cascade = QuickStage(quick, given.threshold, given.passed_on)
    return Recipe(name, _parse_passes(file.passes, str(path)), calibration, cascade)


def _parse_passes(entries: list[Any], where: str) -> tuple[Pass, ...]:
    numbered = enumerate(entries, start=1)
    passes = tuple(_parse_pass(entry, f"{where}, pass {number}") for number, entry in numbered)
    return _in_working_order(passes, where)


def _in_working_order(passes: tuple[Pass, ...], where: str) -> tuple[Pass, ...]:
    """With their prerequisites put in. An order that a pass does not allow is refused."""
    ordered: list[Pass] = []
    for step in passes:
        if step.comes_first and ordered:
            raise InputError(
                f"{where}: `{step.name}` would undo `{ordered[0].name}`. Give it once, as the "
                "first pass."
            )
        for earlier in ordered:
            if earlier.followed_by is None or step.acts_as in earlier.followed_by:
                continue
            allowed = " and ".join(f"`{name}`" for name in earlier.followed_by)
            raise InputError(
                f"{where}: `{step.name}` follows `{earlier.name}`, and would {earlier.spoil}. Put "
                f"`{earlier.name}` last{allowed and f', or follow it only with {allowed}'}."
            )
        if (needed := step.prerequisite()) and all(each.name != needed.name for each in ordered):
            ordered.append(needed)
        ordered.append(step)
    return tuple(ordered)


def load_calibration(given: Any, recipe: Path = Path()) -> Calibration:
    """A preset's name, a path (looked for beside the recipe first), or the settings themselves."""
    if not isinstance(given, str):
        return parse(Calibration, given, f"{recipe}, calibration")
    path = find_file("calibration", given, recipe.parent)
    return parse(Calibration, read_yaml(path), str(path))


def _parse_pass(entry: Any, where: str) -> Pass:
    entry = {entry: None} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or len(entry) != 1:
        raise InputError(
            f"{where}: expected one pass with its settings, such as "
            "`- prune_heads: {ratio: 0.1}`. Start each pass with a dash, and indent its settings "
            "further than its name."
        )
    [(name, settings)] = entry.items()
    if name not in PASSES:
        raise InputError(
            f"{where}: unknown pass '{name}'.{suggestion(str(name), PASSES)} "
            f"The passes are: {', '.join(PASSES)}."
        )
    return parse(PASSES[name], {} if settings is None else settings, f"{where} ({name})")
