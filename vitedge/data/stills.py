"""Frames that stand for their clips, wherever images are needed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vitedge.data.folders import ImageFile, image_file
from vitedge.files import cache_root, staged
from vitedge.progress import track
from vitedge.runtime.finding import is_clip
from vitedge.runtime.video import count_frames, frames

# More than any shipped calibration draws.
FRAMES_IN_ALL = 256


def as_stills(inputs: Sequence[ImageFile], each: int | None = None) -> list[ImageFile]:
    """Images as they are, and `each` clip as that many evenly spaced frames, which form a group."""
    if not inputs or not is_clip(inputs[0].path):
        return list(inputs)
    count = each or -(-FRAMES_IN_ALL // len(inputs))
    return [
        replace(
            image_file(path),
            class_name=clip.class_name,
            group=clip.group or clip.digest,
            clip=clip.digest,
        )
        for clip in track(inputs, "Taking frames")
        for path in _frame_files(clip, count)
    ]


def _frame_files(clip: ImageFile, count: int) -> list[Path]:
    """They are cached, in a folder with the clip's name for a report to show."""
    folder = cache_root() / "frames" / f"{clip.digest}-{count}" / clip.path.name
    if not folder.is_dir():
        with staged(folder) as staging:
            staging.mkdir()
            _write_frames(clip.path, count, staging)
    return sorted(folder.glob("*.png"), key=lambda path: int(path.stem))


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
