"""Frames that stand for their clips, wherever images are needed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vitedge.data.folders import ImageFile, image_file
from vitedge.runtime.cache import keep_in_use, marked
from vitedge.runtime.hashing import content_key
from vitedge.runtime.inputs.files import is_clip
from vitedge.runtime.inputs.video import count_frames, frames
from vitedge.support.cache import Cache
from vitedge.support.files import discard, staged
from vitedge.support.progress import track

# More than any shipped calibration draws.
FRAMES_IN_ALL = 256


def clips_as_frames(inputs: Sequence[ImageFile], each: int | None = None) -> list[ImageFile]:
    """Images as they are, and `each` clip as that many evenly spaced frames, which form a group."""
    if not inputs or not is_clip(inputs[0].path):
        return list(inputs)
    count = each or -(-FRAMES_IN_ALL // len(inputs))
    return [
        replace(
            frame,
            class_name=clip.class_name,
            group=clip.group or clip.digest,
            clip=clip.digest,
            labels=clip.labels,
            training_side=clip.training_side,
        )
        for clip in track(inputs, "Taking frames")
        for frame in _frame_files(clip, count)
    ]


def _frame_files(clip: ImageFile, count: int) -> list[ImageFile]:
    """They are cached, in a folder with the clip's name for a report to show."""
    keep_in_use("frames")
    cache = Cache("frames", clip.digest, clip.path.name, count)
    folder = marked(cache.folder) / clip.path.name

    def listed() -> tuple[list[ImageFile], bytes]:
        paths = sorted(folder.glob("[0-9]*.png"), key=lambda path: int(path.stem))
        files = [image_file(path) for path in paths]
        return files, content_key([file.digest for file in files]).encode()

    files, digest = listed()
    if cache.get("digest") != digest:
        discard(folder)
        with staged(folder) as staging:
            staging.mkdir()
            _write_frames(clip.path, count, staging)
        files, digest = listed()
        cache.put("digest", digest)
    return files


def _write_frames(clip: Path, count: int, folder: Path) -> None:
    length = count_frames(clip)
    wanted = {(2 * part + 1) * length // (2 * count) for part in range(count)}
    for frame in frames(clip):
        if frame.number in wanted:
            wanted.remove(frame.number)
            frame.image().save(folder / f"{frame.number}.png", compress_level=1)
            if not wanted:
                return
    frame.image().save(folder / f"{frame.number}.png", compress_level=1)
