"""A recipe one pass at a time: each model on the way is made again, exported and measured."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Artifact, open_artifact
from vitedge.measure.accuracy import paired_drop
from vitedge.measure.findings import Step
from vitedge.measure.scoring import answers_of
from vitedge.models.checkpoint import CHECKPOINT_FOLDER, load_checkpoint
from vitedge.models.model import Model
from vitedge.passes import Pass
from vitedge.passes.fit_head import FitHead
from vitedge.passes.quantize import Quantize
from vitedge.passes.quantize_weights import QuantizeWeights
from vitedge.pipeline import context_for, export
from vitedge.recipe import Recipe, from_record
from vitedge.targets.bench import Bench, this_cpu
from vitedge.training.task import Task

# The work that scoring all of a recipe's steps may take.
STEP_GMACS = 4000
LEAST_IMAGES = 100
TIMED_RUNS = 24


@dataclass(frozen=True)
class Scored:
    """A model of the run, and the class that it gave each scoring image."""

    artifact: Artifact
    said: np.ndarray

    def load(self) -> Model:
        return load_checkpoint(self.artifact.folder / CHECKPOINT_FOLDER)


@dataclass(frozen=True)
class Stepper:
    """`images` score, and are in a random order. `scratch` is emptied after each use."""

    reference: Scored
    images: Sequence[ImageFile]
    truth: np.ndarray
    pool: Sequence[ImageFile]
    task: Task
    bench: Bench
    scratch: Path

    def steps(self, final: Scored) -> tuple[list[Step], int]:
        """The steps from the reference on, and how many images scored them."""
        try:
            made = [([], self.reference.artifact), *self._made(final)]
            between = [artifact for _, artifact in made[1:-1]]
            gmacs = sum(artifact.manifest.gmacs_exported for artifact in between)
            count = min(max(int(STEP_GMACS / (gmacs or 1e-9)), LEAST_IMAGES), len(self.images))
            steps = [_unmeasured(*each) for each in made]
            for index, (step, (_, artifact)) in enumerate(zip(steps, made, strict=True)):
                if artifact in (self.reference.artifact, final.artifact):
                    said = (final if index else self.reference).said
                elif _awaits_a_head(steps[index:]):
                    continue
                else:
                    name, bench = f"step {index}", self._bench_between
                    bench.prepare(name, artifact)
                    said = answers_of(name, artifact, self.images[:count], bench).best[:, 0]
                self._add_accuracy(step, said[:count])
            if between and not self._bench_between.stands_in:
                self._add_speed(steps, [artifact for _, artifact in made])
            return steps, count
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)

    @property
    def _bench_between(self) -> Bench:
        """A GPU's engines take minutes each to build, so its steps are only scored, on this CPU."""
        if self.bench.target.on_gpu:
            return replace(this_cpu(), target=self.bench.target, stands_in=True)
        return self.bench

    def _made(self, final: Scored) -> Iterator[tuple[list[str], Artifact]]:
        """Training is never repeated. Passes whose model cannot be had join the next step."""
        recipe, target = from_record(final.artifact.manifest.recipe), self.bench.target
        groups, names = _groups(recipe.passes), list[str]()
        shutil.rmtree(self.scratch, ignore_errors=True)
        model: Model | None = self.reference.load()
        assert model
        context = context_for(model, replace(recipe, passes=()), self.pool, target, self.task)
        for index, group in enumerate(groups[:-1]):
            names += [step.name for step in group]
            if _only_rounds(groups[index + 1 :]):
                model = final.load()
                model.dequantize()
            elif model is None or any(step.needs_teacher for step in group):
                model = None
                continue
            else:
                for step in group:
                    step.apply(model, context)
            folder = self.scratch / str(index)
            export(model, Recipe(f"the model after {names[-1]}"), self.pool, target, folder)
            yield names, open_artifact(folder)
            names = []
        if groups:
            yield names + [step.name for step in groups[-1]], final.artifact

    def _add_accuracy(self, step: Step, said: np.ndarray) -> None:
        truth, before = self.truth[: len(said)], self.reference.said[: len(said)]
        step.agreement = 100 * float(np.mean(said == before))
        step.drop, interval = paired_drop(before == truth, said == truth)
        step.drop_ci = interval if step.passes else None

    def _add_speed(self, steps: list[Step], artifacts: list[Artifact]) -> None:
        models = [self.bench.place("a step", artifact) for artifact in artifacts]
        rounds = list(self.bench.time_in_turns(models, 1, TIMED_RUNS))
        medians = np.median(np.concatenate(rounds, axis=1), axis=1).tolist()
        for step, median in zip(steps, medians, strict=True):
            step.latency_ms, step.speedup = median, medians[0] / median


def _groups(passes: Sequence[Pass]) -> list[list[Pass]]:
    """A new head belongs to the pass that made it needed."""
    groups: list[list[Pass]] = []
    for step in passes:
        if not (groups and isinstance(step, FitHead)):
            groups.append([])
        groups[-1].append(step)
    return groups


def _only_rounds(later: list[list[Pass]]) -> bool:
    """The bundle then holds the float weights of the step before."""
    return [len(group) for group in later] == [1] and isinstance(
        later[0][0], Quantize | QuantizeWeights
    )


def _awaits_a_head(steps: Sequence[Step]) -> bool:
    """Its old head would say nothing of what the pass cost."""
    first, *later = (FitHead.name in step.passes for step in steps)
    return not first and any(later)


def _unmeasured(passes: list[str], artifact: Artifact) -> Step:
    return Step(passes=passes, gmacs=artifact.manifest.gmacs_exported, size_mb=artifact.size_mb)
