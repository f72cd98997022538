"""`compare`: a new model against an old one, as CI needs it after retraining."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

from vitedge.commands.arguments import (
    as_path,
    choose_target,
    cpu_notice,
    export_as_is,
    harness_for,
    load_runnable,
    open_bundles,
)
from vitedge.commands.options import CompareOptions, PathLike, command_line, takes_options
from vitedge.data.copies import Grouping, with_groups
from vitedge.data.folders import (
    ImageFile,
    check_readable,
    require_folder,
    subfolders,
    unlabelled_images,
    with_bit_depth,
)
from vitedge.data.layouts import Part, parts_of
from vitedge.data.roles import draw, never_seen
from vitedge.deploy.artifact import Artifact
from vitedge.deploy.harness import Harness
from vitedge.measure.comparison import (
    NAMES,
    Comparison,
    SharedClasses,
    compare_models,
    shared_classes,
)
from vitedge.measure.results import Role
from vitedge.measure.variants import Entry
from vitedge.models.spec import ModelSpec
from vitedge.report.comparison_page import COMPARISON_FORMATS, comparison_files
from vitedge.report.formats import check_out_file, write_out_file
from vitedge.report.privacy import private_twin
from vitedge.report.terminal import print_comparison, print_json
from vitedge.support.constraints import Constraints
from vitedge.support.messages import InputError, log, recorded_warnings
from vitedge.tasks import check_metric_name


@takes_options
def compare(
    old: PathLike, new: PathLike, data: PathLike, **options: Unpack[CompareOptions]
) -> Comparison:
    """Score and time `new` against `old`. Images with no labels give only their agreement.

    `out` is a page or a JSON file to write. A missed budget is no error: see `budget.met`.
    """
    command = command_line("compare", compare, [old, new], {"data": data, **options})
    out, models = as_path(options["out"]), [old, new]
    constraints = Constraints(options["max_drop"], options["max_class_drop"])
    check_metric_name(options["metric"])
    if out:
        check_out_file(out, COMPARISON_FORMATS, [*map(Path, models)])
    if not as_path(data).exists():
        require_folder(as_path(data), "--data")
    bundles = open_bundles(models)
    target = choose_target(options, bundles)
    opening = harness_for(target, options, allow_accuracy_only=True)
    with recorded_warnings() as warnings, opening as harness, TemporaryDirectory() as scratch:
        entries = [
            _entry(side, str(model), bundle, harness, Path(scratch))
            for side, (model, bundle) in enumerate(zip(models, bundles, strict=True))
        ]
        cards = [entry.artifact.manifest for entry in entries]
        classes = shared_classes(*cards)
        train, part = parts_of(as_path(data), options["label_column"], cards[0].task.labelling)
        if out:
            tables = [each.table for each in (train, part) if each and each.table]
            check_out_file(out, COMPARISON_FORMATS, tables)
        grouping = Grouping.of(options["group_by"], cards[1].group_by or cards[0].group_by)
        images = _images(part, classes, constraints) if classes else part.read()
        log.info(part.describe(images))
        images = never_seen(with_groups(images, part.folder, grouping), [x.history for x in cards])
        images = cards[0].to_score(draw(images, options["limit"]))
        entries = [_reading(entry, images) for entry in entries]
        for warning in (*harness.warnings, *(classes.warnings() if classes else ())):
            log.warning(warning)
        found = compare_models(
            entries, classes, images, harness, constraints, command, options["metric"]
        )
    found = Comparison(**dict(found) | {"warnings": warnings})
    if out:
        private_twin(out).unlink(missing_ok=True)
        for file, content in comparison_files(found, out, options["images"]).items():
            write_out_file(file, content)
    return found


def _entry(
    side: int, model: str, bundle: Artifact | None, harness: Harness, scratch: Path
) -> Entry:
    if not (artifact := bundle):
        loaded = load_runnable(spec := ModelSpec(model))
        spec.warn_of_assumed(loaded.card, loaded.knows_its_size)
        artifact = export_as_is(loaded, harness.target, scratch / NAMES[side])
    made_for = artifact.manifest.deployment.engine
    if notice := cpu_notice(model, artifact, harness.engine):
        log.warning(notice)
    elif bundle and made_for != harness.engine.name:
        log.warning(
            "%s is made for %s, and is timed here on %s.", model, made_for, harness.engine.name
        )
    role: Role = "compressed" if side else "reference"
    return Entry(NAMES[side], role, artifact, str(bundle.folder) if bundle else None)


def _reading(entry: Entry, images: list[ImageFile]) -> Entry:
    check_readable(images, framing := with_bit_depth(entry.artifact.manifest.preprocessing, images))
    return replace(entry, artifact=entry.artifact.reading(bits=framing.bits))


def _images(part: Part, classes: SharedClasses, constraints: Constraints) -> list[ImageFile]:
    names = [folder.name for folder in subfolders(part.folder)]
    if not part.has_class_folders or classes.knows_any(names):
        return part.read()
    fault = f"The images in {part.folder} have no labels"
    if names:
        fault += f": no folder there is named after a class, as '{classes.labels[0]}' would be"
    if constraints != Constraints():
        raise InputError(f"{fault}. A budget needs them. Label the images, or drop the budget.")
    if names:
        log.warning("%s.", fault)
    return unlabelled_images(part.folder)


def compare_command(as_json: bool, **given: Any) -> bool:
    found = compare(**given)
    if as_json:
        print_json(found)
    else:
        print_comparison(found, given["out"], given["images"])
    return found.budget.met is False
