"""Each class's figures and the pass/reject counts, written the same in every view."""

from dataclasses import dataclass

from vitedge.measure.results import ClassFigures, GateFigures, Rate
from vitedge.report.cells import figure


@dataclass(frozen=True)
class ClassTable:
    headings: list[str]
    rows: list[list[str]]
    caption: str


def class_table(classes: list[ClassFigures], most: int) -> ClassTable:
    """With the confusion matrix, or past `most` classes only those that fare worst."""
    answers = [each.label for each in classes]
    has_drops = any(each.drop is not None for each in classes)
    caption = "A numbered column counts the images that were given that class."
    if len(classes) > most:
        caption = f"The {most} of {len(classes)} classes that fare worst. The JSON has them all."
        classes, answers = sorted(classes, key=lambda c: (-(c.drop or 0), c.recall))[:most], []
    others = [each.images - sum(each.confusion.get(to, 0) for to in answers) for each in classes]
    has_others = bool(answers) and any(others)
    headings = ["class", "recall", "precision", *["drop"] * has_drops]
    headings += [str(number) for number in range(1, len(answers) + 1)] or ["images"]
    rows = []
    for number, (each, other) in enumerate(zip(classes, others, strict=True), start=1):
        shares = [each.recall, each.precision, *[each.drop] * has_drops]
        counts = [each.confusion.get(to, 0) for to in answers] or [each.images]
        rows.append(
            [
                f"{number} {each.label}" if answers else each.label,
                *(figure(share, "{:.1f}") for share in shares),
                *map(str, counts + [other] * has_others),
            ]
        )
    return ClassTable(headings + ["other"] * has_others, rows, caption)


def describe_gate(gate: GateFigures) -> str:
    return (
        f"Passing only '{gate.ok_class}', it misses {_rate(gate.escapes, 'defects')} and rejects "
        f"{_rate(gate.false_rejects, 'good parts')}. The bounds hold with 95% confidence."
    )


def _rate(rate: Rate, what: str) -> str:
    return f"{rate.count} of {rate.total} {what} (at most {rate.upper_bound:.2%})"
