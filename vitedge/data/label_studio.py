"""What is particular to Label Studio's exports: CSV, TSV, JSON-MIN and the full JSON."""

import re
from collections.abc import Collection
from typing import Any

# As `tables.py` spells headings. They say who labelled an image and when, and never what it shows.
BOOKKEEPING = {"id", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement"}
# Both are empty for a task that nobody submitted.
OF_AN_ANNOTATION = "annotationid", "annotator"
# An upload is renamed: eight hex digits go before its name, and its punctuation is dropped.
UPLOAD = re.compile(r"(?:^|/)upload/\d+/(?:[\da-f]{8}-)?([^/]+)$")


def is_export(headings: Collection[str]) -> bool:
    return set(OF_AN_ANNOTATION) <= set(headings)


def is_task(record: dict[str, Any]) -> bool:
    return isinstance(record.get("data"), dict) and "annotations" in record


def flattened(task: dict[str, Any]) -> list[dict[str, Any]]:
    """A record for each annotation, as JSON-MIN has them. A model's predictions are no labels."""
    kept = [each for each in task["annotations"] if not each.get("was_cancelled")]
    records = []
    for number, annotation in enumerate(kept, start=1):
        results = (each for each in annotation["result"] if each["type"] == "choices")
        choices = {each["from_name"]: each["value"]["choices"] for each in results}
        records.append({**task["data"], "annotation_id": number, "annotator": None, **choices})
    return records or [{**task["data"], "annotation_id": None, "annotator": None}]


def as_uploaded(name: str) -> str:
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))
