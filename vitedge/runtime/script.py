"""The command line of a bundle's `predict.py`."""

from __future__ import annotations

import argparse
import json
import logging
import sys
from dataclasses import asdict
from pathlib import Path

from .backend import ENGINES
from .errors import VitedgeError, log
from .images import expand_paths
from .prediction import Predictor


def main(bundle: Path) -> int:
    parser = argparse.ArgumentParser(description="Classify images with this bundle.")
    add = parser.add_argument
    add("images", nargs="*", type=Path, help="image files, or folders of them")
    add("--json", action="store_true", help="print a JSON object for each image")
    add("--threads", type=int, help="CPU threads (default: all)")
    add("--engine", choices=ENGINES, help="what to run on (default: the bundle's own)")
    add("--self-test", action="store_true", help="check this device against the stored outputs")
    add("--rebuild", action="store_true", help="build the TensorRT engine afresh")
    given = parser.parse_args()
    if not (given.images or given.self_test or given.rebuild):
        parser.error("give images, or --self-test")
    if given.threads is not None and given.threads < 1:
        parser.error("--threads must be 1 or more")
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    try:
        _run(bundle, given)
    except VitedgeError as error:
        print(error.for_terminal(), file=sys.stderr)
        return error.exit_code
    return 0


def _run(bundle: Path, given: argparse.Namespace) -> None:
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
    for path in files:
        print(predictor.predict_file(path).as_line(given.json), flush=True)
