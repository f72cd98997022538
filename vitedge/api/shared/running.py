"""What `evaluate`, `predict` and `benchmark` share: the file that runs, and where."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vitedge.api.shared.options import PathLike
from vitedge.export.artifact import Artifact, open_artifact
from vitedge.export.foreign import foreign_bundle
from vitedge.models.foreign import ForeignModel
from vitedge.models.spec import ModelSpec
from vitedge.runtime.deployable import CPU_ENGINE
from vitedge.runtime.manifest import find_bundle
from vitedge.support import defaults
from vitedge.support.errors import InputError
from vitedge.targets import Target, find_target
from vitedge.targets.target import TORCH_ENGINES

if TYPE_CHECKING:
    from vitedge.models.model import Model


def require_bundle(given: PathLike) -> Path:
    if not (folder := find_bundle(given)):
        raise InputError(
            f"{given} is not a bundle: it has no manifest.json. Give the `bundle` folder of a "
            "run, or make one with `vitedge export MODEL --out DIR`."
        )
    return folder


def open_bundles(models: Sequence[PathLike]) -> list[Artifact | None]:
    return [open_artifact(bundle) if bundle else None for bundle in map(find_bundle, models)]


def choose_target(options: Mapping[str, Any], bundles: Sequence[Artifact | None]) -> Target:
    """This machine's CPU unless named. A bundle runs on its own engine, if that may be there."""
    given, device, precision = options["target"], options["device"], options.get("precision")
    own = next((bundle.manifest for bundle in bundles if bundle), None)
    engine = own.deployment.engine if own and (device or not own.deployment.for_gpu) else None
    target = find_target(given or engine or defaults.TARGET)
    if target.engine in TORCH_ENGINES:
        inherited = own.deployment.float_precision if own and own.deployment.for_gpu else None
        return target.in_float(precision or inherited)
    if precision and all(bundles):
        raise InputError(
            "A bundle runs at the precision that it has. Drop --precision, or make another with "
            "`vitedge export`."
        )
    return target.in_float(precision)


def cpu_notice(name: str, artifact: Artifact, engine: str) -> str | None:
    if engine != CPU_ENGINE or not artifact.manifest.deployment.for_gpu:
        return None
    return (
        f"{name} is made for {artifact.manifest.target}, and runs here on the CPU, with ONNX "
        "Runtime. That shows its accuracy, but not its speed. Give --device or --target for that."
    )


def load_runnable(spec: ModelSpec) -> "Model | ForeignModel":
    model = spec.load_onnx() if spec.is_onnx else spec.load()
    model.card.require_supported()
    return model


def knows_its_size(model: "Model | ForeignModel") -> bool:
    """A graph has its input's shape, and a ViT its position table."""
    return isinstance(model, ForeignModel) or model.network.has_tokens


def export_as_is(model: "Model | ForeignModel", target: Target, folder: Path) -> Artifact:
    if isinstance(model, ForeignModel):
        return foreign_bundle(model, folder, target)
    # Imported late, so that a bundle is measured without torch.
    from vitedge.pipeline.build import Pipeline, check_model_and_recipe
    from vitedge.pipeline.recipe import Recipe

    check_model_and_recipe(model, recipe := Recipe(model.card.source.name), target)
    return Pipeline([], target).build(model, recipe, folder)
