"""Each class's figures and the pass/reject counts, written the same in every view."""

from collections import Counter
from collections.abc import Callable

from vitedge.outputs.figures import REJECTED, ClassFigures, GateFigures, Rate
from vitedge.report.cells import describe_drop, figure
from vitedge.report.tables import Cell, Table, share

MAX_LISTED = 12
CLASS_COLUMNS: dict[str, Callable[[ClassFigures], str]] = {
    "recall": lambda each: f"{each.recall:.1f}",
    "precision": lambda each: figure(each.precision, "{:.1f}"),
    "drop": lambda each: describe_drop(each.drop, 1),
    "passed %": lambda each: f"{100 * (each.passed or 0) / each.images:.1f}",
    "unknown %": lambda each: f"{100 * (each.unknown or 0) / each.images:.1f}",
}


def class_table(classes: list[ClassFigures], most: int) -> Table:
    """With the confusion matrix, or past `most` classes only those that fare worst."""
    if has_several_labels(classes):
        return _label_table(classes, most)
    answers = [each.label for each in classes]
    has_drops = any(each.drop is not None for each in classes)
    caption = "A numbered column counts the images that were given that class."
    if len(classes) > most:
        caption = f"The {most} of {len(classes)} classes that fare worst. The JSON has them all."
        classes, answers = sorted(classes, key=lambda c: (-(c.drop or 0), c.recall))[:most], []
    has_gate = any(each.passed is not None for each in classes)
    extras = {"rejected": [each.confusion.get(REJECTED, 0) for each in classes]} if has_gate else {}
    listed = [*answers, REJECTED]
    extras["other"] = [x.images - sum(x.confusion.get(to, 0) for to in listed) for x in classes]
    extras = {name: counts for name, counts in extras.items() if answers and any(counts)}
    if "rejected" in extras:
        caption += " One that was labelled good, but did not pass, is under rejected."
    kinds = ["passed %"] if has_gate else ["recall", "precision"]
    kinds += ["drop"] * has_drops + ["unknown %"] * any(x.unknown is not None for x in classes)
    counted = [str(number) for number in range(1, len(answers) + 1)] or ["images"]
    rows: list[list[str | Cell]] = []
    for at, each in enumerate(classes):
        counts = [*(each.confusion.get(to, 0) for to in answers), *(x[at] for x in extras.values())]
        shaded = [Cell(str(count), shade=share(count, each.images) ** 0.4) for count in counts]
        name = f"{at + 1} {each.label}" if answers else each.label
        figures = (CLASS_COLUMNS[kind](each) for kind in kinds)
        rows.append([name, *figures, *(shaded or [Cell(str(each.images))])])
    return Table(["class", *kinds, *counted, *extras], rows, caption)


def unknown_table(classes: list[ClassFigures]) -> Table | None:
    """For where the classes are too many to list."""
    worst = sorted((x for x in classes if x.unknown), key=lambda x: -(x.unknown or 0) / x.images)
    rows = [[x.label, CLASS_COLUMNS["unknown %"](x), str(x.images)] for x in worst[:MAX_LISTED]]
    caption = f"{len(rows)} of the {len(worst)} classes that have unknown images. The JSON has all."
    return Table(["class", "unknown %", "images"], rows, caption) if rows else None


def has_several_labels(classes: list[ClassFigures]) -> bool:
    return any(each.f1 is not None for each in classes)


def _label_table(labels: list[ClassFigures], most: int) -> Table:
    caption = "A label is given from its threshold up."
    if len(labels) > most:
        caption = f"The {most} of {len(labels)} labels with the lowest F1. The JSON has them all."
        labels = sorted(labels, key=lambda each: each.f1 or 0)[:most]
    rows = [
        [
            each.label,
            *(
                figure(x, "{:.1f}")
                for x in (each.average_precision, each.f1, each.recall, each.precision)
            ),
            figure(each.threshold, "{:.3g}"),
            str(each.images),
        ]
        for each in labels
    ]
    return Table(["label", "AP", "F1", "recall", "precision", "threshold", "images"], rows, caption)


def answers_lost(figures: ClassFigures) -> int:
    return round((figures.drop or 0) * figures.images / 100)


def losers_table(classes: list[ClassFigures]) -> Table | None:
    """By answers, and not by points, or any class of one image would head the list."""
    losers = [each for each in classes if answers_lost(each) > 0]
    if not losers:
        return None
    losers.sort(key=lambda each: (-answers_lost(each), -(each.drop or 0)))
    rows: list[list[str | Cell]] = [
        [
            each.label,
            Cell(str(answers_lost(each)), bar=share(answers_lost(each), answers_lost(losers[0]))),
            str(each.images),
            f"{each.recall + (each.drop or 0):.1f}",
            f"{each.recall:.1f}",
        ]
        for each in losers[:MAX_LISTED]
    ]
    caption = f"Of {len(classes)} classes, {len(losers)} lost more right answers than they gained."
    return Table(["class", "answers lost", "images", "recall before", "after"], rows, caption)


def confusions_table(classes: list[ClassFigures], before: list[ClassFigures]) -> Table | None:
    """The largest cells off the diagonal, for a matrix that is too large to show."""
    now, earlier = _mistakes(classes), _mistakes(before)
    ranked = sorted(now, key=lambda pair: (-now[pair], earlier[pair]))[:MAX_LISTED]
    if not ranked:
        return None
    rows: list[list[str | Cell]] = [
        [*pair, Cell(str(now[pair]), bar=share(now[pair], now[ranked[0]])), str(earlier[pair])]
        for pair in ranked
    ]
    caption = f"The largest errors in the matrix of {len(classes)} classes. The JSON has all of it."
    return Table(["class", "taken for", "images", "before"], rows, caption, text_columns=2)


def describe_gate(gate: GateFigures) -> str:
    return (
        f"Passing only '{gate.ok_class}', it misses {_rate(gate.escapes, 'defects')} and rejects "
        f"{_rate(gate.false_rejects, 'good parts')}. The bounds hold with 95% confidence."
    )


def describe_unknown(unknown: Rate) -> str:
    return f"It rejects {_rate(unknown, 'scoring images')} as unknown."


def _mistakes(classes: list[ClassFigures]) -> Counter[tuple[str, str]]:
    cells = ((each.label, *cell) for each in classes for cell in each.confusion.items())
    return Counter({(true, said): count for true, said, count in cells if said != true})


def _rate(rate: Rate, what: str) -> str:
    effective = round(rate.effective_images or rate.total)
    counted = f", as they count as {effective} independent ones" * (effective < 0.95 * rate.total)
    return f"{rate.count} of {rate.total} {what} (at most {rate.upper_bound:.2%}{counted})"
