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
    name: str,
    artifact: Artifact,
    images: Sequence[ImageFile],
    harness: Harness,
    doing: str = "Scoring",
) -> Answers:
    """The model's predictions. Progress is cached, so an interrupted scoring resumes."""
    model = asdict(harness.as_run(name, artifact)) | {"name": None, "file": None}
    model["cascade"] = artifact.quick and (artifact.quick.sha256, artifact.manifest.cascade)
    cache = Cache("scores", model, [image.digest for image in images], harness.conditions.key())
    rows = json.loads(cache.get("answers") or "[]")
    if not (remaining := images[len(rows) :]):
        log.info("Scores of %s are cached.", name)
        return Answers.from_rows(rows)
    log.info("%s %s on %d images.", doing, name, len(remaining))
    saved = time.monotonic()
    try:
        new_rows = harness.classify(name, artifact, remaining)
        for row in track(new_rows, f"{doing} {name}", len(remaining)):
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
    records = harness.classify_clips(name, artifact, clips, stride, 1)
    per_clip, right = [], 0
    for index in track(truth, f"Scoring {name}"):
        while "frame" in (record := next(records)):
            right += record["best"][0] == index
        per_clip.append(record)
    next(records, None)  # reads to the end, so that a remote job can finish
    frames = sum(clip["frames"] for clip in per_clip)
    seconds = sum(clip["frames"] / clip["fps"] for clip in per_clip)
    rows = [
        (clip["best"], clip["score"], clip["passed"], False, (), clip.get("novelty"), 0, False)
        for clip in per_clip
    ]
    fps = None if harness.accuracy_only else frames / seconds
    video = VideoFigures(stride=stride, frames=frames, frame_top1=100 * right / frames, fps=fps)
    return Answers.from_rows(rows), video
