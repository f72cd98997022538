"""Where a training stands, and the files that it is kept in."""

import csv
import io
import math
import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vitedge.support.errors import InputError
from vitedge.support.files import staged, write_text
from vitedge.support.progress import log

FORMAT_VERSION = 1
CURVE_COLUMNS = ("step", "epoch", "learning_rate", "loss", "held_out_loss", "held_out_top1")


@dataclass
class State:
    """`step` updates are done. `best` holds the weights of `best_epoch`, where 0 is the start."""

    step: int = 0
    best_epoch: int = 0
    best_loss: float = math.inf
    stopped: bool = False
    curves: list[dict[str, float]] = field(default_factory=list)
    best: list[Tensor] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    optimiser: dict[str, Any] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)


def save_state(state: State, path: Path) -> None:
    """The file before stays whole until this one is."""
    with staged(path) as staging, staging.open("wb") as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **vars(state)}, file)
        except RuntimeError as error:  # how PyTorch passes on a full disk
            raise OSError(f"{path} cannot be written ({error.__context__ or error})") from error


def load_state(path: Path) -> State:
    if not path.is_file():
        return State()
    try:
        with zipfile.ZipFile(path) as archive:  # PyTorch writes checksums, but does not read them
            if archive.testzip():
                raise zipfile.BadZipFile
        record = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, ValueError, pickle.PickleError, zipfile.BadZipFile):
        log.warning("The checkpoint %s is damaged, so training starts again.", path)
        return State()
    if record.pop("format_version") > FORMAT_VERSION:
        raise InputError(f"The checkpoint {path} is from a later release. Upgrade vitedge.")
    return State(**record)


def holds_curves(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline().strip() == ",".join(CURVE_COLUMNS).encode()


def write_curves(state: State, path: Path) -> None:
    text = io.StringIO()
    table = csv.DictWriter(text, CURVE_COLUMNS, lineterminator="\n")
    table.writeheader()
    table.writerows(state.curves)
    write_text(path, text.getvalue())
