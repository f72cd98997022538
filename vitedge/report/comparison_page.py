"""What `vitedge compare` shows of a new model against an old one."""

from pathlib import Path

from PIL import ImageOps

from vitedge.data.folders import ImageFile, first_picture
from vitedge.measure.comparison import Change, Comparison
from vitedge.report.cells import (
    Table,
    describe_conditions,
    describe_drop,
    describe_range,
    models_table,
    notes,
)
from vitedge.report.html import data_address, render, terms_in
from vitedge.report.privacy import Censor, private_twin
from vitedge.report.summary import describe_gate, describe_unknown

# Of each kind of change.
MAX_PICTURES = 24
SIDE = 196
COMPARISON_FORMATS = ".html", ".json"
LOST, GAINED, WRONG, CHANGED = "Lost", "Gained", "Wrong in both", "Changed"


def render_comparison(found: Comparison, is_private: bool) -> str:
    """Only a private page has pictures and paths."""
    found = found if is_private else _public(found)
    kinds = {kind: list[Change]() for kind in (LOST, GAINED, WRONG, CHANGED)}
    for change in found.changed:
        kinds[kind_of(change)].append(change)
    models, classes = models_table([found.old, found.new]), class_changes(found)
    return render(
        "comparison.html",
        found=found,
        models=models,
        notes=comparison_notes(found),
        classes=classes,
        kinds={kind: some for kind, some in kinds.items() if some},
        most=MAX_PICTURES if is_private else 0,
        picture=_picture,
        answer=describe_answer,
        conditions=describe_conditions(found.conditions, 1),
        terms=terms_in([models, classes]),
    )


def _public(found: Comparison) -> Comparison:
    censor = Censor(found.command, [found.old, found.new])
    old, new = (censor.variant(each) for each in (found.old, found.new))
    old.bundle, new.bundle = (x.bundle and censor.model(x.bundle) for x in (old, new))
    return censor.cleaned(found, old=old, new=new)


def comparison_notes(found: Comparison) -> list[str]:
    both = [found.old, found.new]
    gates = [f"{each.name}: {describe_gate(each.gate)}" for each in both if each.gate]
    return [
        *(f"{each.name} is {each.bundle or each.source}." for each in both),
        *notes(both),
        *gates,
        *(f"{each.name}: {describe_unknown(each.unknown)}" for each in both if each.unknown),
    ]


def class_changes(found: Comparison, most: int | None = None) -> Table | None:
    """Those that lost most come first."""
    ranked = sorted(
        found.classes, key=lambda each: ((each.gained or 0) - (each.lost or 0), -each.drop)
    )
    what = "IoU" if any(each.old_iou is not None for each in ranked) else "recall"
    rows = [
        [
            *(each.label, str(each.images)),
            *(f"{getattr(each, f'{side}_{what.lower()}'):.1f}" for side in ("old", "new")),
            *(describe_drop(each.drop, 1), describe_range(each.drop_ci, 1)),
        ]
        for each in ranked[:most]
    ]
    caption = f"The {most} of {len(ranked)} classes that lost most. The page and the JSON have all."
    headings = "class", "images", f"old {what}", f"new {what}", "drop", "95% interval"
    return Table(headings, rows, caption if len(rows) < len(ranked) else "") if rows else None


def kind_of(change: Change) -> str:
    if change.truth is None or change.old == change.new:
        return CHANGED
    return {change.old: LOST, change.new: GAINED}.get(change.truth, WRONG)


def describe_answer(label: str, passed: bool | None) -> str:
    return label if passed is None else f"{label}, {'pass' if passed else 'reject'}"


def _picture(change: Change) -> str:
    picture = first_picture(ImageFile(change.file or Path(change.path), ""), at_least=SIDE)
    return data_address(ImageOps.contain(picture, (SIDE, SIDE)))


def comparison_files(found: Comparison, out: Path, with_images: bool) -> dict[Path, bytes]:
    if out.suffix.lower() == ".json":
        shown = found if with_images else found.model_copy(update={"changed": []})
        return {out: shown.model_dump_json(indent=1).encode() + b"\n"}
    pages = {out: False, private_twin(out): True} if with_images else {out: False}
    return {page: render_comparison(found, each).encode() for page, each in pages.items()}
