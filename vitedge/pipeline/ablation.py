"""A recipe one pass at a time: each model on the way is made again, exported and measured."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from vitedge.data.folders import ImageFile
from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.deploy.harness import Harness, cpu_harness
from vitedge.measure.analysis_schema import Step
from vitedge.measure.results import Variant, typical_ms
from vitedge.measure.scoring import Scored, tallies_of
from vitedge.measure.timing import Samples, differ, speedup
from vitedge.models.model import CHECKPOINT_FOLDER, Model, load_checkpoint
from vitedge.passes import PASSES
from vitedge.passes.base import Pass
from vitedge.pipeline.build import context_for, export_bundle, keep_answers
from vitedge.pipeline.recipe import Recipe, from_record
from vitedge.support.messages import log
from vitedge.training.problem import Problem

# The work that scoring all of a recipe's steps may take.
STEP_GMACS = 4000
MIN_IMAGES = 100
TIMED_RUNS = 40
_Made = tuple[list[str], Artifact]


@dataclass(frozen=True)
class ScoredModel:
    """A model of the run, its answers on the scoring images, and its figures."""

    artifact: Artifact
    scored: Scored
    variant: Variant

    def load(self) -> Model:
        return load_checkpoint(self.artifact.folder / CHECKPOINT_FOLDER)


@dataclass(frozen=True)
class PassAblation:
    """`images` score, and are in a random order. `scratch` is emptied after each use."""

    reference: ScoredModel
    images: Sequence[ImageFile]
    problem: Problem
    harness: Harness
    scratch: Path

    def steps(self, final: ScoredModel) -> tuple[list[Step], int]:
        """The steps from the reference on, and how many images scored them."""
        try:
            made = _those_that_change([([], self.reference.artifact), *self._made(final)])
            between = [artifact for _, artifact in made[1:-1]]
            gmacs = sum(artifact.manifest.gmacs_exported for artifact in between)
            count = min(max(int(STEP_GMACS / (gmacs or 1e-9)), MIN_IMAGES), len(self.images))
            steps = [_unmeasured(*each) for each in made]
            before = self.reference.scored.first(count)
            for index, (step, (_, artifact)) in enumerate(zip(steps, made, strict=True)):
                if artifact in (self.reference.artifact, final.artifact):
                    scored = (final if index else self.reference).scored.first(count)
                elif _awaits_a_head(steps[index:]):
                    continue
                else:
                    name, harness = f"step {index}", self._step_harness
                    harness.prepare(name, artifact)
                    tallies = tallies_of(name, artifact, before.images, harness)
                    scored = replace(before, card=artifact.manifest, tallies=tallies)
                self._add_accuracy(step, before, scored)
            if between and not self._step_harness.accuracy_only:
                self._add_speed(steps, [artifact for _, artifact in made], final.variant)
            _take_times(steps[0], self.reference.variant)
            if steps[1:]:
                _take_times(steps[-1], final.variant)
            if len(steps) == 2:
                steps[1].gain, steps[1].gain_ci = steps[1].speedup, steps[1].speedup_ci
            return steps, count
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)

    @property
    def _step_harness(self) -> Harness:
        """A GPU's engines take minutes each to build, so its steps are only scored, on this CPU."""
        if self.harness.target.on_gpu:
            return replace(cpu_harness(), target=self.harness.target, accuracy_only=True)
        return self.harness

    def _made(self, final: ScoredModel) -> Iterator[_Made]:
        """Training is never repeated. Passes whose model cannot be had join the next step."""
        recipe = from_record(final.artifact.manifest.recipe)
        groups, names = _groups(recipe.passes), list[str]()
        shutil.rmtree(self.scratch, ignore_errors=True)
        model: Model | None = self.reference.load()
        assert model
        context = context_for(self.problem, model, replace(recipe, passes=()))
        keep_answers(self.problem, model, [step for group in groups[:-1] for step in group])
        for index, group in enumerate(groups[:-1]):
            names += [step.name for step in group]
            if _only_rounds(groups[index + 1 :]):
                model = final.load()
                model.dequantize()
            elif model is None or any(step.trains for step in group):
                model = None
                continue
            else:
                for step in group:
                    step.apply(model, context)
            folder = self.scratch / str(index)
            export_bundle(self.problem, model, Recipe(f"the model after {names[-1]}"), folder)
            yield names, open_artifact(folder)
            names = []
        if groups:
            yield names + [step.name for step in groups[-1]], final.artifact

    def _add_accuracy(self, step: Step, before: Scored, scored: Scored) -> None:
        step.agreement = 100 * float(scored.agrees_with(before).mean())
        step.drop, interval = self.problem.metric.drop(before.outcomes, scored.outcomes)
        step.drop_ci = interval if step.passes else None

    def _add_speed(self, steps: list[Step], artifacts: list[Artifact], final: Variant) -> None:
        """A timing that contradicts the run's own was made in other conditions, and is dropped."""
        models = [self.harness.place("a step", artifact) for artifact in artifacts]
        times = self.harness.time_in_turns(models, 1, TIMED_RUNS)
        samples = [Samples(each, self.harness.runs_per_turn) for each in times]
        if differ(speedup(samples[0], samples[-1])[1], final.speedup_ci):
            log.info("The steps' timing disagrees with the run's own, and is left out.")
            return
        for step, (before, own) in zip(steps[1:], pairwise(samples), strict=True):
            step.speedup, step.speedup_ci = speedup(samples[0], own)
            step.gain, step.gain_ci = speedup(before, own)
            step.latency_ms = (typical_ms(self.reference.variant) or 0) / step.speedup


def _take_times(step: Step, variant: Variant) -> None:
    step.latency_ms = typical_ms(variant)
    step.speedup, step.speedup_ci = variant.speedup, variant.speedup_ci


def _those_that_change(made: list[_Made]) -> list[_Made]:
    """A pass that leaves the file as it was is no step. The last still stands for the bundle."""
    kept = made[:1]
    for passes, artifact in made[1:]:
        if artifact.sha256 != kept[-1][1].sha256:
            kept.append((passes, artifact))
        elif kept[1:]:
            kept[-1] = kept[-1][0], artifact
    return kept


def _groups(passes: Sequence[Pass]) -> list[list[Pass]]:
    """A new head belongs to the pass that made it needed."""
    groups: list[list[Pass]] = []
    for step in passes:
        if not (groups and step.fits_head):
            groups.append([])
        groups[-1].append(step)
    return groups


def _only_rounds(later: list[list[Pass]]) -> bool:
    """The bundle then holds the float weights of the step before."""
    return [len(group) for group in later] == [1] and later[0][0].only_rounds


def _awaits_a_head(steps: Sequence[Step]) -> bool:
    """Its old head would say nothing of what the pass cost."""
    first, *later = (any(PASSES[name].fits_head for name in step.passes) for step in steps)
    return not first and any(later)


def _unmeasured(passes: list[str], artifact: Artifact) -> Step:
    return Step(passes=passes, gmacs=artifact.manifest.gmacs_exported, size_mb=artifact.size_mb)
