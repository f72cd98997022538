"""The folder that goes to the device: the model, its runtime, its self-test and its manifest."""

import copy
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.data.sizes import usual_size, usual_tiles
from vitedge.data.synthetic import pictures
from vitedge.deploy.bank import add_bank
from vitedge.deploy.graph import FIRST_WITH_8_BITS
from vitedge.deploy.onnx_file import VerifiedFile, write_onnx
from vitedge.deploy.targets import Target
from vitedge.models.card import Card, public_name
from vitedge.models.foreign import ForeignModel
from vitedge.models.graphs.files import rename_value, save_graph
from vitedge.models.model import CHECKPOINT_FOLDER, Model, save_checkpoint
from vitedge.runtime.backends import Runner
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    MAP_NAME,
    NOVELTY_NAME,
    OUTPUT_NAME,
    QUICK_FOLDER,
    RUNTIME_PACKAGE,
    SELF_TEST_FOLDER,
    file_sha256,
    inner_bundles,
    read_manifest,
    verified_file,
)
from vitedge.runtime.self_test import IMAGE, LOGITS, NOVELTIES, PIXELS, STORED_TYPE, tested
from vitedge.support.cache import runtime_sources
from vitedge.support.files import staged, write_text
from vitedge.support.messages import InputError, log
from vitedge.tasks.task import ANOMALY
from vitedge.version import __version__

PREDICT_FILE = "predict.py"
PREDICT_SCRIPT = f'''\
"""Classify images: python predict.py IMAGE... It needs NumPy, Pillow and an engine.

For a camera loop, `from predict import Predictor`. See MODEL_CARD.md.
"""

import sys
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
sys.path.insert(0, str(BUNDLE))

from {RUNTIME_PACKAGE} import predictor


class Predictor(predictor.Predictor):
    def __init__(self, bundle=BUNDLE, **options):
        super().__init__(bundle, **options)


if __name__ == "__main__":
    sys.exit(predictor.main(BUNDLE))
'''


def card_of_a_new_file(card: Card) -> Card:
    """With nothing that was derived from another file, and no path of the user's."""
    source = card.source.model_copy(update={"name": public_name(card.source.name)})
    derived = dict.fromkeys(("gate", "unknown_rate", "thresholds"))
    return card.model_copy(update=derived | {"source": source, "steps": without_paths(card.steps)})


def without_paths(record: Any) -> Any:
    """Of steps, or of a recipe. Only a student's `model` can be one."""
    return renaming_students(record, public_name)


def renaming_students(record: Any, rename: Callable[[str], str]) -> Any:
    if isinstance(record, list):
        return [renaming_students(each, rename) for each in record]
    if not isinstance(record, dict):
        return record
    if isinstance(student := record.get("student"), dict):
        return {"student": student | {"model": rename(student["model"])}}
    return {key: renaming_students(value, rename) for key, value in record.items()}


def finish_bundle(folder: Path, card: Card, target: Target, facts: dict[str, Any]) -> None:
    """Add the runtime, and a manifest of all that is then in the folder."""
    facts = facts | {"target": target.name, "model_file": target.engine.model_file}
    facts |= {"outputs": [card.task.output, *card.task.other_outputs], "decoder": card.task.decoder}
    _write_runtime(folder)
    _write_manifest(folder, facts | {"hashes": _hashes(folder)} | card.model_dump(mode="json"))


def amend_manifest(folder: Path, facts: dict[str, Any], files_changed: bool = False) -> None:
    manifest = read_manifest(folder) | facts
    _write_manifest(folder, manifest | {"hashes": _hashes(folder)} if files_changed else manifest)


def copy_bundle(bundle: Path, folder: Path, with_checkpoint: bool = True) -> None:
    """The same model, with all that was derived from it, and with this release's runtime."""
    manifest = read_manifest(bundle)
    for name in manifest["hashes"]:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{bundle / MANIFEST_FILE} lists a file outside it. Make it again.")
        top = name.partition("/")[0]
        is_written_anew = top in (QUICK_FOLDER, RUNTIME_PACKAGE, PREDICT_FILE)
        if not is_written_anew and (with_checkpoint or top != CHECKPOINT_FOLDER):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(verified_file(bundle, manifest, name), folder / name)
    for inner in inner_bundles(bundle, manifest):
        copy_bundle(inner, folder / inner.name, with_checkpoint)
    _write_runtime(folder)
    card = Card.model_validate(manifest)
    public = card_of_a_new_file(card).model_dump(mode="json", include={"source", "steps"})
    facts = manifest | card.model_dump(mode="json") | public | {"hashes": _hashes(folder)}
    _write_manifest(folder, facts | {"recipe": without_paths(manifest["recipe"])})


def _write_runtime(folder: Path) -> None:
    write_text(folder / PREDICT_FILE, PREDICT_SCRIPT)
    for name, source in runtime_sources().items():
        if not name.startswith("device/"):
            write_text(folder / RUNTIME_PACKAGE / name, source)


def _hashes(folder: Path) -> dict[str, str]:
    files = sorted(x for x in folder.rglob("*") if x.is_file() and x != folder / MANIFEST_FILE)
    return {path.relative_to(folder).as_posix(): file_sha256(path) for path in files}


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    versions = {"format_version": FORMAT_VERSION, "vitedge_version": __version__}
    write_text(folder / MANIFEST_FILE, json.dumps(versions | manifest | versions, indent=1))


def write_self_test(folder: Path, preprocessing: Preprocessing, engine: Runner) -> None:
    folder.mkdir()
    for number, picture in enumerate(pictures(preprocessing)):
        pixels = preprocessing.apply(picture)
        picture.save(folder / IMAGE.format(number))
        pixels.astype(STORED_TYPE).tofile(folder / PIXELS.format(number))
        found = tested(engine.outputs(pixels[None]))
        found.astype(STORED_TYPE).tofile(folder / LOGITS.format(number))


def write_novelties(folder: Path, preprocessing: Preprocessing, engine: Runner) -> None:
    inputs = (preprocessing.apply(picture)[None] for picture in pictures(preprocessing))
    novelties = [engine.outputs(pixels)[NOVELTY_NAME].item() for pixels in inputs]
    np.array(novelties, STORED_TYPE).tofile(folder / NOVELTIES)


def write_bundle(
    model: Model,
    destination: Path,
    target: Target,
    recipe: dict[str, Any],
    sample: np.ndarray | None = None,
    quick: Path | None = None,
    labelled: Sequence[ImageFile] = (),
) -> None:
    """If the recipe has a `quick` stage, the finished bundle of that is moved in.

    An anomaly model's bank is made of the `labelled` images.
    """
    check_bank(model.card, target, labelled)
    with staged(destination) as folder:
        folder.mkdir()
        file = folder / target.engine.model_file
        written = write_onnx(model, file, sample, target.rules)
        tiles, in_bank = usual_tiles(labelled, model.card.preprocessing), 0.0
        if model.card.output_kind == ANOMALY:
            written, in_bank = _with_bank(model, file, written, labelled, target)
        write_self_test(folder / SELF_TEST_FOLDER, model.card.preprocessing, written.engine)
        distance, deployment = written.distance, target.deployment(written.float32_layers)
        if model.scheme and model.scheme.group and model.scheme.bits == 8:
            deployment = replace(deployment, onnxruntime=FIRST_WITH_8_BITS)
        del written  # its engine is as large as the model
        checks = {"logit_distance": distance, **target.check_graph(file)}
        card = card_of_a_new_file(model.card)
        save_checkpoint(replace(model, card=card), folder / CHECKPOINT_FOLDER)
        if quick:
            shutil.move(quick, folder / QUICK_FOLDER)
        facts = {
            "precision": model.precision if model.scheme else deployment.float_precision,
            "deployment": asdict(replace(deployment, full_range=model.has_full_range)),
            "scheme": model.scheme and asdict(model.scheme),
            "parameters": model.parameters,
            "gmacs": tiles * (model.gmacs() + in_bank),
            "gmacs_exported": tiles * (model.gmacs(trimmed=True) + in_bank),
            "tiles": tiles,
            "usual_size": usual_size(labelled) if labelled and card.task.is_dense else None,
            "checks": checks,
            "recipe": without_paths(recipe),
            **({"cascade": {"threshold": recipe["cascade"]["threshold"]}} if quick else {}),
        }
        finish_bundle(folder, card, target, facts)


def check_bank(card: Card, target: Target, goods: Sequence[ImageFile]) -> None:
    if card.preprocessing.tile and not card.task.is_dense:
        raise InputError(
            "--tile is for finding defects and for segmenting, and the output of "
            f"{card.source.name} is '{card.output_kind}'. Leave it out."
        )
    if card.output_kind != ANOMALY:
        return
    if not goods:
        raise InputError(
            "A bank of good parts holds for one file only, and this would be a new one. Make it "
            "with `vitedge export BUNDLE --data DIR`, and use that bundle as it is."
        )
    if target.engine.runs_checkpoint:
        raise InputError(
            f"The bank of good parts is in the ONNX file, which {target.name} does not run. Use "
            "--target tensorrt or onnxruntime-cuda."
        )


def _with_bank(
    model: Model, file: Path, written: VerifiedFile, goods: Sequence[ImageFile], target: Target
) -> tuple[VerifiedFile, float]:
    """With the GMACs that it adds."""
    bank, pinned = add_bank(file, written.engine, goods, model.card)
    model.card.note_fitted(image.digest for image in goods)
    engine = CpuSession(file, for_gpu=target.rules.for_gpu, full_range=model.has_full_range)
    patches = engine.outputs(engine.sample_input(1))[MAP_NAME].size
    pinned = written.float32_layers + pinned * (target.rules.half and target.rules.weakly_typed)
    return VerifiedFile(engine, written.distance, pinned), patches * bank.weights / 1e9


def write_foreign_bundle(
    model: ForeignModel, destination: Path, target: Target, recipe: dict[str, Any]
) -> None:
    """Around an ONNX file from another tool. It has no checkpoint, and its work is not counted."""
    check_bank(model.card, target, ())
    full_range = not target.rules.for_gpu and model.has_full_range
    if full_range and not target.arm:
        log.warning(
            "%s has INT8 weights of the full range, which can overflow on x86 without VNNI and "
            "cost accuracy there. It is run as it is. If it is for ARM, give --target arm64.",
            model.card.source.name,
        )
    graph, card = copy.deepcopy(model.graph), card_of_a_new_file(model.card)
    rename_value(graph.graph, OUTPUT_NAME, card.task.output)
    in_float = "fp16" if model.precision == "fp16" else "fp32"
    deployment = replace(
        target.deployment([]),
        float_precision=in_float,
        weakly_typed=False,
        full_range=full_range and bool(target.arm),
        fixed_batch=model.fixed_batch,
    )
    with staged(destination) as folder:
        folder.mkdir()
        save_graph(graph, file := folder / target.engine.model_file)
        engine = CpuSession.of(file, deployment)
        write_self_test(folder / SELF_TEST_FOLDER, card.preprocessing, engine)
        facts = {"precision": model.precision, "deployment": asdict(deployment)}
        counts = {"parameters": model.parameters, "gmacs": 0, "gmacs_exported": 0, "checks": {}}
        finish_bundle(folder, card, target, {**facts, **counts, "recipe": recipe})
