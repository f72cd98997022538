"""Running a model over the scoring images or clips, one at a time as it is timed and shipped."""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict

from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Artifact
from vitedge.measure.results import VideoFigures
from vitedge.outputs.figures import Answers
from vitedge.support.cache import Cache
from vitedge.support.progress import log, track
from vitedge.targets.harness import Harness

SECONDS_BETWEEN_SAVES = 20


def answers_of(
    name: str, artifact: Artifact, images: Sequence[ImageFile], harness: Harness
) -> Answers:
    """They are cached by all that decides them, even if the scoring is cut short."""
    model = asdict(harness.as_run(name, artifact)) | {"name": None, "file": None}
    cache = Cache("scores", model, [image.digest for image in images], harness.conditions.key())
    rows = json.loads(cache.get("answers") or "[]")
    if not (left := images[len(rows) :]):
        log.info("Scores of %s are cached.", name)
        return Answers.from_rows(rows)
    log.info("Scoring %s on %d images.", name, len(left))
    saved = time.monotonic()
    try:
        for row in track(harness.classify(name, artifact, left), f"Scoring {name}", len(left)):
            rows.append(row)
            if time.monotonic() - saved > SECONDS_BETWEEN_SAVES:
                cache.put("answers", json.dumps(rows).encode())
                saved = time.monotonic()
    finally:
        cache.put("answers", json.dumps(rows).encode())
    return Answers.from_rows(rows)


def score_clips(
    name: str,
    artifact: Artifact,
    clips: Sequence[ImageFile],
    truth: Sequence[int],
    harness: Harness,
    stride: int,
) -> tuple[Answers, VideoFigures]:
    """Frames of one clip are alike, so each clip counts once."""
    records, wholes, right = harness.classify_clips(name, artifact, clips, stride, 1), [], 0
    for index in track(truth, f"Scoring {name}"):
        while "frame" in (record := next(records)):
            right += record["best"][0] == index
        wholes.append(record)
    next(records, None)  # lets a device end its answer
    frames = sum(whole["frames"] for whole in wholes)
    seconds = sum(whole["frames"] / whole["fps"] for whole in wholes)
    answers = Answers.from_rows([(each["best"], each["score"], each["passed"]) for each in wholes])
    fps = None if harness.accuracy_only else frames / seconds
    return answers, VideoFigures(
        stride=stride, frames=frames, frame_top1=100 * right / frames, fps=fps
    )
