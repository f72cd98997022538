"""What every page shares: escaped text, pictures within the file, and what its words mean."""

import base64
import io
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from PIL import Image

from vitedge.report.cells import Table
from vitedge.support.messages import printable

# A longer name would not fit a phone.
LONGEST_UNBROKEN = 36
# Under each heading of a column that it explains.
TERMS = {
    "target": "The engine or board that the model was made for.",
    "precision": "For a model, its number format: FP32 takes 4 bytes a weight, FP16 2, and INT8 1. "
    "For a class, the percentage of the answers with that name that were right.",
    "top-1": "The percentage of images whose class the model gave as its first answer.",
    "balanced": "Balanced accuracy: the mean of the classes' recalls, so each counts the same.",
    "macro F1": "The mean of F1 over the classes or labels that have images.",
    "F1": "The harmonic mean of precision and recall.",
    "mAP": "Mean average precision: the mean of AP over the labels.",
    "AP": "Average precision: how well a label's images rank above the rest, at any threshold.",
    "threshold": "The chance from which a label is given.",
    "recall@1": "The percentage of images whose nearest other test image is of the same class.",
    "cosine": "The mean cosine of the model's embeddings to the original's, times 100.",
    "agreement": "With no labels: the percentage of images that get the original's answer.",
    "AUROC": "The chance, in %, that a defect scores above a good part. Guessing gives 50.",
    "synthetic AUROC": "With no real defects: the chance, in %, that a good part with a painted "
    "defect scores above one without.",
    "mIoU": "The mean of IoU over the classes, from the pixels of all images together.",
    "IoU": "Intersection over union: of the pixels that have a class or were given it, the "
    "percentage for which both hold.",
    "rejected %": "The percentage of a kind's images that were rejected.",
    "your metric": "The function that was given as the metric, times 100.",
    "top-5": "The percentage whose class was among its five likeliest answers.",
    "drop": "The percentage points of accuracy lost against the original, on the same images.",
    "95% interval": "The range of true values that the measurements allow. For a drop, below "
    "zero is a gain. A budget is proved if the whole interval is within it.",
    "agrees %": "The percentage of images that get the same answer from both models.",
    "missed": "Defects that passed as good parts.",
    "rejected": "Good parts that did not pass.",
    "passed %": "The percentage of a class's images that passed as good parts.",
    "unknown %": "The percentage of a class's images that were rejected as unknown.",
    "unknown": "Test images that were rejected as unlike those that the model was made with.",
    "score error": "How many points the model's stated chance is, on average, from how often it is "
    "right: the expected calibration error.",
    "p50 ms": "The median time for one image. Of all runs, 90% are faster than p90 and 99% than "
    "p99.",
    "speed": "How many times as fast as the model that it is compared with.",
    "speed interval": "The 95% interval of that. If it holds 1, the two may be equally fast.",
    "RAM MB": "The peak memory of a process that only loads and runs the model.",
    "mJ/image": "The energy for one image, in millijoules.",
    "GMACs": "Billions of multiply-accumulate operations for one image.",
    "recall": "The percentage of a class's images that were given that class.",
    "divergence": "The KL divergence of the model from the original.",
    "heads": "The attention heads of a block.",
    "MLP width": "The hidden units of a block's two-layer network.",
    "tokens": "The patches of the image that a block works on. Merging leaves fewer.",
    "ranks": "The inner size of each layer that was split into two thinner ones.",
}
SAME_AS = {"tokens in": "tokens", "old recall": "recall", "recall before": "recall"}
SAME_AS |= {"old IoU": "IoU"}
KL_DIVERGENCE = {
    "KL divergence": "How far a change moves the model's probabilities. 0 is not at all."
}
OF_A_RUN = {
    **KL_DIVERGENCE,
    "original": "The model that you gave, before any compression.",
    "baseline": "A small convolutional network (CNN) that you might ship instead.",
    "test images": "Those that give every figure here. They train and choose nothing.",
    "validation images": "Others that the models did not learn. They set thresholds, and pick "
    "the model to ship.",
    "bundle": "The folder that holds a model and all that a device needs to run it.",
    "Pareto front": "The models that no other beats in both accuracy and cost.",
}


def render(template: str, **values: Any) -> str:
    return _pages().get_template(template).render(values)


def data_address(picture: Image.Image | bytes, kind: str = "jpeg") -> str:
    if isinstance(picture, Image.Image):
        picture.save(file := io.BytesIO(), kind, quality=85)
        picture = file.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"


@cache
def _pages() -> Environment:
    pages = Environment(
        loader=PackageLoader("vitedge.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    pages.filters.update(with_code=_with_code, unbroken=_unbroken)
    return pages


def _with_code(text: str) -> Markup:
    """What stands between backticks is set as code."""
    parts = enumerate(re.split(r"`([^`]+)`", printable(text)))
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part) if at % 2 else escape(part) for at, part in parts)


def _unbroken(text: str) -> Markup:
    """No name is parted at a hyphen."""
    parts = enumerate(
        re.split(rf"(?<!\S)(?=\S*-)(\S{{2,{LONGEST_UNBROKEN}}})(?!\S)", printable(text))
    )
    name = Markup('<span class="unbroken">{}</span>')
    return Markup().join(name.format(part) if at % 2 else escape(part) for at, part in parts)


def terms_in(tables: Iterable[object], more: dict[str, str] | None = None) -> dict[str, str]:
    shown = (table for table in tables if isinstance(table, Table))
    headings = {SAME_AS.get(heading, heading) for table in shown for heading in table.headings}
    return (more or {}) | {term: meaning for term, meaning in TERMS.items() if term in headings}
