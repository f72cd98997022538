"""How many scoring images a model rejects as unknown, and whether that is too many."""

from vitedge.export.artifact import Manifest
from vitedge.outputs.class_metrics import rate_of
from vitedge.outputs.figures import Answers, Rate
from vitedge.runtime.inference.stages import MAX_KNOWN_NOVELTY


def unknown_rate(answers: Answers) -> Rate | None:
    return None if answers.novelty is None else rate_of(~(answers.novelty <= MAX_KNOWN_NOVELTY))


def unknown_rate_warning(name: str, manifest: Manifest, found: Rate | None) -> str | None:
    familiar = manifest.familiar
    if not (familiar and found and familiar.is_exceeded(found.count / found.total, found.total)):
        return None
    return (
        f"{name} rejects {found.count} of the {found.total} scoring images as unknown, against a "
        f"rate of {familiar.rate:g}. They differ from those that it was made with. Its accuracy "
        "does not show that."
    )
