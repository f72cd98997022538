"""Scoring a model on clips. Frames of one clip are alike, so each clip counts once."""

from collections.abc import Sequence

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Artifact
from vitedge.measure.results import VideoFigures
from vitedge.measure.scoring import Answers
from vitedge.progress import track
from vitedge.targets.bench import Bench


def score_clips(
    name: str,
    artifact: Artifact,
    clips: Sequence[ImageFile],
    truth: Sequence[int],
    bench: Bench,
    stride: int,
) -> tuple[Answers, VideoFigures]:
    records, wholes, right = bench.watch(name, artifact, clips, stride, 1), [], 0
    for index in track(truth, f"Scoring {name}"):
        while "frame" in (record := next(records)):
            right += record["best"][0] == index
        wholes.append(record)
    next(records, None)  # lets a device end its answer
    frames = sum(whole["frames"] for whole in wholes)
    seconds = sum(whole["frames"] / whole["fps"] for whole in wholes)
    best, scores, passed = ([whole[key] for whole in wholes] for key in ("best", "score", "passed"))
    answers = Answers(np.array(best), np.array(scores), np.array(passed, bool))
    fps = None if bench.stands_in else frames / seconds
    return answers, VideoFigures(
        stride=stride, frames=frames, frame_top1=100 * right / frames, fps=fps
    )
