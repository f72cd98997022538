"""The one training loop: what it minimises, its steps, and the state that it resumes from."""

import csv
import io
import math
import pickle
import random
import time
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitedge.data.folders import ImageFile
from vitedge.models.model import Model, save_checkpoint
from vitedge.runtime.machine import available_cores
from vitedge.runtime.manifest import content_key
from vitedge.support.files import in_the_way, staged, write_text
from vitedge.support.messages import InputError, VitedgeError, log, track
from vitedge.tasks.metrics import TOP_1
from vitedge.training.distributed import (
    FastProducts,
    Processes,
    best_device,
    has_fast_bf16,
    run_on_workers,
    within_gpu_memory,
)
from vitedge.training.features import images_at_once
from vitedge.training.problem import Workspace
from vitedge.training.settings import (
    SmallRowDamping,
    Training,
    View,
    make_optimiser,
    schedule_factor,
)

FORMAT_VERSION = 1
CURVE_COLUMNS = ("step", "epoch", "learning_rate", "loss", "held_out_loss", "held_out_top1")
SECONDS_BETWEEN_CHECKPOINTS = 120
# How many images go through the network at once, unless `accumulation` says.
AT_ONCE = {"cpu": 8, "cuda": 64}
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
Item = TypeVar("Item")
_FitAndHeld = tuple[list[ImageFile], list[ImageFile]]


class Objective(nn.Module, ABC):
    """The network stays in evaluation mode, with no dropout and fixed batch statistics.

    An image's loss then never depends on its batch, or on which process met it.
    """

    def __init__(self, model: Model, settings: Training) -> None:
        super().__init__()
        self.model, self.network, self.settings = model, model.network, settings
        self.task = model.card.task
        self.measure = "top-1" if TOP_1 in self.task.metrics else "match"
        self.least_at_once = images_at_once(model.card.preprocessing)

    @abstractmethod
    def groups(self) -> list[dict[str, Any]]:
        """What trains, as an optimiser takes it."""

    def view_number(self, epoch: int) -> int:
        return epoch + 1

    def inputs(self, view: View) -> tuple[np.ndarray, ...]:
        """Runs in a decoding thread."""
        preprocessing = self.model.card.preprocessing
        return (preprocessing.normalised(view.picture(preprocessing, self.settings)),)

    @abstractmethod
    def forward(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        """Each view's loss."""

    @abstractmethod
    def validate(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        """A row for each held-out view, for `validation_metrics`."""

    @abstractmethod
    def validation_metrics(self, rows: Tensor, images: Sequence[ImageFile]) -> tuple[float, float]:
        """A loss to stop by, and the percentage of right answers."""

    def finish(self) -> None:
        """Leave all that was learned in the model itself."""
        self.requires_grad_(False).zero_grad()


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


@dataclass(frozen=True)
class _Files:
    checkpoint: Path
    curves: Path


def train(
    objective: Objective,
    fit: Sequence[ImageFile],
    held: Sequence[ImageFile],
    name: str,
    workspace: Workspace | None,
) -> int:
    """Leave the model as it was after its best epoch on `held`, and give that epoch's number.

    With no such images, that is the last.
    """
    fit, held = (sorted(part, key=lambda image: image.digest) for part in (fit, held))
    model, files = objective.model, None
    if workspace:
        key = content_key(name, model.network.structure, model.card.steps, objective.settings)
        checkpoint = workspace.scratch / f"{name}-{key[:12]}.pt"
        files = _Files(checkpoint, workspace.curves / f"{name}.csv")
        if files.curves.exists() and not (checkpoint.exists() or holds_curves(files.curves)):
            raise in_the_way(files.curves)
    state = load_state(files.checkpoint) if files else State()
    log.info(
        "Training on %d images%s.", len(fit), f"; {len(held)} others tell when to stop" * bool(held)
    )
    if state.step:
        log.info("Resuming after step %d.", state.step)
    run_on_workers(partial(_run, objective, (fit, held), state, None))
    if not _run(objective, (fit, held), state, files):
        raise _diverged(objective, state, name, files)
    model.card.note_fitted(each.digest for each in fit + held)
    if not state.best_epoch:
        log.warning("No epoch of %s did better than its start, which is therefore kept.", name)
    return state.best_epoch


def _run(objective: Objective, images: _FitAndHeld, state: State, files: _Files | None) -> bool:
    """False if the loss stopped being finite."""
    decoding = ThreadPoolExecutor(min(available_cores(), 8))
    # On a CPU, the fused kernel's backward pass can take several times as long as the plain one.
    attention = sdpa_kernel(SDPBackend.MATH) if best_device().type == "cpu" else nullcontext()
    with decoding as decoders, torch.enable_grad(), within_gpu_memory(), FastProducts(), attention:
        loop = _Loop(objective, state, decoders, files)
        stayed_finite = loop.run(*images)
        loop.finish()
    return stayed_finite


class _Loop:
    def __init__(
        self, objective: Objective, state: State, decoders: ThreadPoolExecutor, files: _Files | None
    ) -> None:
        self._objective, self._settings, self._state = objective, objective.settings, state
        self._decoders, self._files, self._saved_at = decoders, files, time.monotonic()
        self._processes = Processes()
        self._device = self._processes.device
        groups = objective.to(self._device).groups()
        self._rates = [group["lr"] for group in groups]
        self._weights: list[Tensor] = [weight for group in groups for weight in group["params"]]
        self._optimiser = make_optimiser(groups, self._settings)
        self._damping = SmallRowDamping(objective.network)
        self._half = HALF_TYPES.get(self._precision())
        self._scaler = torch.GradScaler(self._device.type, enabled=self._half is torch.float16)
        if state.weights:
            self._set_weights(state.weights)
            self._optimiser.load_state_dict(state.optimiser)
            self._scaler.load_state_dict(state.scaler or self._scaler.state_dict())
        is_told = self._settings.accumulation
        usual = max(AT_ONCE[self._device.type], objective.least_at_once)
        self._most_at_once = self._settings.batch_size if is_told else usual
        self._parallel = self._processes.parallel(objective)

    def run(self, fit: list[ImageFile], held: list[ImageFile]) -> bool:
        state, settings = self._state, self._settings
        per_epoch = math.ceil(len(fit) / settings.batch_size)
        if not state.curves:
            state.curves.append({"step": 0, "epoch": 0})
            if not self._end_epoch(0, held):
                return False
        while not state.stopped:
            epoch, done = divmod(state.step, per_epoch)
            batches = self._batches(fit, epoch)[done:]
            shares = [self._own_share(batch) for batch in batches]
            title = f"Epoch {epoch + 1} of {settings.epochs}"
            for at, inputs in enumerate(
                track(self._decoded(shares), title, "batches", len(shares))
            ):
                share = schedule_factor(state.step, per_epoch * settings.epochs, settings.warmup)
                loss = self._update(shares[at], inputs, len(batches[at]), share)
                if not math.isfinite(loss):
                    return False
                state.step += 1
                row = {"step": state.step, "epoch": epoch + 1, "loss": loss}
                state.curves.append(row | {"learning_rate": share * self._rates[0]})
                is_due = time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
                if is_due and state.step % per_epoch:
                    self._save()
            if not self._end_epoch(epoch + 1, held):
                return False
        return True

    def finish(self) -> None:
        if self._files:
            write_curves(self._state, self._files.curves)
        if self._state.best:
            self._set_weights(self._state.best)
        self._objective.cpu().finish()
        torch.cuda.empty_cache()

    def _precision(self) -> str:
        if self._settings.precision != "auto":
            return self._settings.precision
        # Half precision would round the values a second time, ahead of the quantizer.
        if self._objective.model.scheme:
            return "fp32"
        if has_fast_bf16():
            return "bf16"
        return "fp16" if self._device.type == "cuda" else "fp32"

    def _batches(self, fit: list[ImageFile], epoch: int) -> list[list[View]]:
        views = [View(image, self._objective.view_number(epoch)) for image in fit]
        random.Random(f"{self._settings.seed}-{epoch}").shuffle(views)
        return _in_parts(views, self._settings.batch_size)

    def _own_share(self, batch: list[View]) -> list[View]:
        """A process that is left none still has to take part; `_update` then ignores its view."""
        return batch[self._processes.rank :: self._processes.count] or batch[:1]

    def _decoded(self, batches: list[list[View]]) -> Iterator[list[Tensor]]:
        """The next batch decodes while the caller works on this one."""
        started = (self._decoders.map(self._objective.inputs, batch) for batch in [*batches, []])
        for decoding, _ in pairwise(started):
            parts = zip(*decoding, strict=True)
            yield [torch.from_numpy(np.stack(part)).to(self._device) for part in parts]

    def _update(self, views: list[View], inputs: list[Tensor], count: int, share: float) -> float:
        """One step on a batch of `count` views, of which `views` fall to this process."""
        processes, settings = self._processes, self._settings
        # The processes' gradients are averaged, where they should be summed.
        factor = processes.count / count if processes.rank < count else 0.0
        while (total := self._gradients(views, inputs, factor)) is None:
            torch.cuda.empty_cache()
        mean_loss = float(processes.summed(total)) / processes.count
        self._scaler.unscale_(self._optimiser)
        norm = torch.nn.utils.get_total_norm([w.grad for w in self._weights if w.grad is not None])
        # With loss scaling, an overflow only means that the scaler skips this step.
        if not math.isfinite(mean_loss) or not (norm.isfinite() or self._scaler.is_enabled()):
            return math.nan
        if settings.clip:
            torch.nn.utils.clip_grads_with_norm_(self._weights, settings.clip, norm)
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate * share
        with self._damping.around_step():
            self._scaler.step(self._optimiser)
        self._scaler.update()
        return mean_loss

    def _gradients(self, views: list[View], inputs: list[Tensor], factor: float) -> Tensor | None:
        """Give the loss, or None if they must be found again from fewer images at a time."""
        processes, parts = self._processes, self._settings.accumulation
        at_once = min(math.ceil(len(views) / parts) if parts else len(views), self._most_at_once)
        spans = _in_parts(
            list(range(len(views))), math.ceil(len(views) / math.ceil(len(views) / at_once))
        )
        total = torch.zeros((), device=self._device)
        self._optimiser.zero_grad()
        try:
            for span in spans:
                with nullcontext() if span is spans[-1] else processes.without_sync(self._parallel):
                    with torch.autocast(self._device.type, self._half, self._half is not None):
                        losses = self._parallel(
                            [views[i] for i in span], *(x[span] for x in inputs)
                        )
                    loss = factor * losses.float().sum()
                    self._scaler.scale(loss).backward()
                total += loss.detach()
        except torch.OutOfMemoryError:
            # The other processes would wait for gradients that never come.
            if len(spans[0]) == 1 or processes.count > 1:
                raise
            self._most_at_once = len(spans[0]) // 2
            log.info("The GPU's memory is full, so it now takes %d at a time.", self._most_at_once)
            return None
        return total

    def _end_epoch(self, epoch: int, held: list[ImageFile]) -> bool:
        state, settings = self._state, self._settings
        if not held:
            state.best_epoch, state.stopped = epoch, epoch == settings.epochs
            if time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS:
                self._save()
            return True
        rows = self._validated(held)
        if not rows.isfinite().all():
            return False
        loss, top1 = self._objective.validation_metrics(rows, held)
        state.curves[-1] |= {"held_out_loss": loss, "held_out_top1": top1}
        what = self._objective.measure
        log.info("After epoch %d: validation loss %.4f, %s %.1f%%.", epoch, loss, what, top1)
        if loss < state.best_loss:
            state.best = [weight.detach().to("cpu", copy=True) for weight in self._weights]
            state.best_epoch, state.best_loss = epoch, loss
        is_out_of_patience = 0 < settings.patience <= epoch - state.best_epoch
        state.stopped = epoch == settings.epochs or is_out_of_patience
        if state.stopped and epoch < settings.epochs:
            log.info("Stopping early, as epoch %d is still the best.", state.best_epoch)
        self._save()
        return True

    @torch.no_grad()
    def _validated(self, held: list[ImageFile]) -> Tensor:
        processes, views = self._processes, [View(image) for image in held]
        batches = _in_parts(
            self._own_share(views), min(self._most_at_once, AT_ONCE[self._device.type])
        )
        loaded = zip(
            batches, track(self._decoded(batches), "Checking", "batches", len(batches)), strict=True
        )
        own = torch.cat([self._objective.validate(batch, *inputs) for batch, inputs in loaded])
        rows = own.new_zeros(len(held), own.shape[1])
        if processes.rank < len(held):
            rows[processes.rank :: processes.count] = own
        return processes.summed(rows).cpu()

    @torch.no_grad()
    def _set_weights(self, values: list[Tensor]) -> None:
        for weight, value in zip(self._weights, values, strict=True):
            weight.copy_(value)

    def _save(self) -> None:
        if self._files:
            state = self._state
            state.weights = [weight.detach() for weight in self._weights]
            state.optimiser, state.scaler = self._optimiser.state_dict(), self._scaler.state_dict()
            save_state(state, self._files.checkpoint)
            write_curves(state, self._files.curves)
        self._saved_at = time.monotonic()


def _in_parts(items: list[Item], size: int) -> list[list[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _diverged(objective: Objective, state: State, name: str, files: _Files | None) -> VitedgeError:
    fault = f"The loss of {name} turned NaN or infinite at step {state.step + 1}."
    if not (state.best or state.step):
        return VitedgeError(f"{fault} Nothing had been trained yet, so check the model's weights.")
    message = f"{fault} Lower the learning rate, or train with `precision: fp32`."
    if files and state.best:
        folder = files.checkpoint.with_name(f"{files.checkpoint.stem}-epoch-{state.best_epoch}")
        if not folder.exists():
            with staged(folder) as staging:
                save_checkpoint(objective.model, staging)
        message += f" The last good checkpoint is {folder}, which any command takes as MODEL."
    return VitedgeError(message)
