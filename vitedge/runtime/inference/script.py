"""The command line of a bundle's `predict.py`."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Iterator

from ..backends.registry import ENGINES
from ..errors import VitedgeError, escape_unencodable_output, log
from ..inputs.files import expand_paths, is_clip
from ..inputs.prefetch import prefetch
from .clips import check_sampling
from .drift import DRIFTED
from .predictions import Prediction
from .predictor import Predictor

INTERRUPTED = 130


def main(bundle: Path) -> int:
    parser = argparse.ArgumentParser(description="Classify images or clips with this bundle.")
    add = parser.add_argument
    add("images", nargs="*", type=Path, help="images, clips, or folders of them")
    add("--json", action="store_true", help="print a JSON object for each image")
    add("--stride", type=int, default=1, help="classify every Nth frame of a clip")
    add("--smooth", type=int, default=1, help="average over the last N classified frames")
    add("--threads", type=int, help="CPU threads (default: one for each core)")
    add("--engine", choices=ENGINES, help="what to run on (default: the bundle's own)")
    add("--self-test", action="store_true", help="check this device against the stored outputs")
    add("--drift", action="store_true", help="say whether the images differ from familiar ones")
    add("--rebuild", action="store_true", help="build the TensorRT engine afresh")
    given = parser.parse_args()
    if not (given.images or given.self_test or given.rebuild):
        parser.error("give images, or --self-test")
    if given.threads is not None and given.threads < 1:
        parser.error("--threads must be 1 or more")
    escape_unencodable_output()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    try:
        return _run(bundle, given)
    except VitedgeError as error:
        print(error.for_terminal(), file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _run(bundle: Path, given: argparse.Namespace) -> int:
    check_sampling(given.stride, given.smooth)
    files = expand_paths(given.images)
    predictor = Predictor(bundle, engine=given.engine, threads=given.threads, rebuild=given.rebuild)
    if given.self_test:
        outcome = predictor.self_test()
        sentence = (
            f"The self-test passed with {predictor.engine}: on {outcome.images} images the logits "
            f"are {outcome.logit_distance:.2%} from the stored ones, of {outcome.tolerance:.0%} "
            "allowed."
        )
        record = {"passed": True, "engine": predictor.engine, **asdict(outcome)}
        print(json.dumps(record) if given.json else sentence)
    if given.drift:
        drift = predictor.drift(files)
        print(json.dumps(asdict(drift)) if given.json else drift)
        return DRIFTED if drift.drifted else 0
    for prediction in _predictions(predictor, files, given.stride, given.smooth):
        print(prediction.as_line(given.json), flush=True)
    return 0


def _predictions(
    predictor: Predictor, files: list[Path], stride: int, smooth: int
) -> Iterator[Prediction]:
    for are_clips, paths in groupby(files, is_clip):
        if are_clips:
            for path in paths:
                yield from predictor.predict_clip(path, stride=stride, smooth=smooth)
        else:
            yield from prefetch(predictor.predict_file, paths)
