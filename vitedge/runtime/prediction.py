"""Classifying image files with a bundle, for `vitedge predict` and the bundle's own script."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Iterator

import numpy as np

from .engine import Engine
from .errors import VitedgeError, printable
from .images import expand_paths
from .manifest import MODEL_FILE, read_manifest, verified_file
from .preprocessing import Preprocessing


@dataclass(frozen=True)
class Prediction:
    """The likeliest class of one image. `score` is its softmax probability."""

    path: str
    index: int
    label: str
    score: float

    def as_line(self, as_json: bool) -> str:
        if as_json:
            return json.dumps(asdict(self))
        return f"{printable(self.path)}\t{printable(self.label)}\t{self.score:.4f}"


def predict_files(bundle: Path, paths: list[Path], threads: int | None) -> Iterator[Prediction]:
    manifest = read_manifest(bundle)
    files = expand_paths(paths)
    preprocessing = Preprocessing.from_dict(manifest["preprocessing"])
    engine = Engine(verified_file(bundle, manifest, MODEL_FILE), threads)

    def classify(path: Path) -> Prediction:
        logits = engine(preprocessing.load(path)[None])[0]
        index = int(logits.argmax())
        score = 1 / float(np.exp(logits - logits[index]).sum())
        return Prediction(str(path), index, manifest["labels"][index], score)

    return map(classify, files)


def main(bundle: Path) -> int:
    parser = argparse.ArgumentParser(description="Classify images with this bundle.")
    parser.add_argument("images", nargs="+", type=Path, help="image files, or folders of them")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each image")
    parser.add_argument("--threads", type=int, help="CPU threads (default: all)")
    arguments = parser.parse_args()
    try:
        for prediction in predict_files(bundle, arguments.images, arguments.threads):
            print(prediction.as_line(arguments.json), flush=True)
    except VitedgeError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return error.exit_code
    return 0
