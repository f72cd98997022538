"""Adding to a run's variants where their speed came from, and pictures of what they changed.

For that, a recipe is made again one pass at a time, and each model on the way is measured.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from vitedge.data.folders import ImageFile
from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.deploy.harness import Harness, cpu_harness
from vitedge.measure.results import (
    Analysis,
    Flip,
    Step,
    TokenMap,
    TokenView,
    Variant,
    typical_ms,
)
from vitedge.measure.scoring import Scored, tallies_of
from vitedge.measure.timing import Samples, differ, speedup
from vitedge.measure.variants import Entry, Measured
from vitedge.models.model import CHECKPOINT_FOLDER, Model, load_checkpoint
from vitedge.models.vit import ViT
from vitedge.passes import PASSES
from vitedge.passes.base import Pass
from vitedge.passes.calibration import Calibration, CalibrationImages
from vitedge.pipeline.build import context_for, export_bundle, keep_answers
from vitedge.pipeline.inspection import block_summaries, layer_sensitivities
from vitedge.pipeline.recipe import Recipe, from_record
from vitedge.pipeline.run_folder import RunFolder
from vitedge.runtime.inputs.files import PICTURES_FOLDER
from vitedge.runtime.inputs.images import decode
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.files import staged
from vitedge.support.messages import VitedgeError, log, printable
from vitedge.training.problem import Problem

# The work that scoring all of a recipe's steps may take.
STEP_GMACS = 4000
MIN_IMAGES = 100
TIMED_RUNS = 40
_Made = tuple[list[str], Artifact]
SIDE = 196
QUALITY = 82
OUTLINE = 255
HATCH, HATCH_SPACING = (30, 110), 5
MAX_LOST, MAX_GAINED = 12, 6
MAPPED_IMAGES, MAPPED_CUTS = 3, 3
LAYER_GMACS = 200
MIN_LAYER_IMAGES, MAX_LAYER_IMAGES = 8, 32


@dataclass(frozen=True)
class ScoredModel:
    """A model of the run, its answers on the test images, and its figures."""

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
    check_time: Callable[[], None] = lambda: None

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
                    self.check_time()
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
            self.check_time()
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
        self.check_time()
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


def as_seen(path: Path, preprocessing: Preprocessing) -> Image.Image:
    """Framed as the model's input is, at the pictures' own resolution."""
    scale = SIDE / max(preprocessing.size)
    framing = preprocessing.at_size(*(max(round(scale * side), 1) for side in preprocessing.size))
    levels = framing.load(path).transpose(1, 2, 0) * framing.std + framing.mean
    return Image.fromarray((255 * levels).round().clip(0, 255).astype(np.uint8))


def thumbnail(path: Path) -> Image.Image:
    return ImageOps.contain(decode(path).convert("RGB"), (SIDE, SIDE))


def token_picture(image: Image.Image, members: np.ndarray, grid: tuple[int, int]) -> Image.Image:
    """`members` is (tokens, patches). Merged ones get their mean colour, and lost ones hatching."""
    owners = np.where(members.any(0), members.argmax(0), -1).reshape(grid)
    rows, columns = np.indices((image.height, image.width))
    owner = owners[rows * grid[0] // image.height, columns * grid[1] // image.width]
    levels = np.array(image)
    for token in np.flatnonzero(members.sum(1) > 1):
        if (region := owner == token).any():
            levels[region] = levels[region].mean(0)
    stripes = np.array(HATCH)[((rows + columns) % HATCH_SPACING == 0).astype(int)]
    levels[owner < 0] = stripes[owner < 0, None]
    is_changed = np.append(members.sum(1) > 1, True)[owner]
    for axis in (0, 1):
        is_border = np.diff(owner, axis=axis, prepend=owner.take([0], axis)) != 0
        levels[is_border & (is_changed | np.roll(is_changed, 1, axis))] = OUTLINE
    return Image.fromarray(levels)


def save_picture(image: Image.Image, run: Path, name: str) -> str:
    """Give its path within the run folder."""
    relative = f"{PICTURES_FOLDER}/{name}.jpg"
    with staged(run / relative) as staging:
        image.save(staging, "JPEG", quality=QUALITY)
    return relative


def flips(before: Scored, after: Scored, run: Path, number: int) -> list[Flip]:
    """The losses and then the gains, each from the surest right answer down."""
    images, was_right, is_right = before.images, before.outcomes.right, after.outcomes.right
    found: list[Flip] = []
    for flipped, right, most in (
        (was_right & ~is_right, before, MAX_LOST),
        (is_right & ~was_right, after, MAX_GAINED),
    ):
        places = np.flatnonzero(flipped)
        for at in sorted(places.tolist(), key=right.sureness, reverse=True)[:most]:
            name = f"flip-{number}-{len(found) + 1}"
            flip = Flip(
                file=short_name(images[at]),
                truth=before.true(at),
                before=before.said(at),
                after=after.said(at),
                picture=save_picture(thumbnail(images[at].path), run, name),
            )
            found.append(flip)
    return found


@torch.no_grad()
def token_maps(model: Model, images: Sequence[ImageFile], run: Path, number: int) -> list[TokenMap]:
    """Each of a few images as it enters, and after some of the cuts, the last among them."""
    network, preprocessing = model.network, model.card.preprocessing
    if not isinstance(network, ViT):
        return []
    structure, prefix = network.structure, network.structure.prefix_tokens
    # A last block that computes only the class token never makes its cut.
    cutting = structure.blocks[: -1 if structure.last_tokens else None]
    if not (cuts := [index for index, block in enumerate(cutting) if block.reduction]):
        return []
    shown = {cuts[(len(cuts) * part - 1) // MAPPED_CUTS] for part in range(1, MAPPED_CUTS + 1)}
    maps = []
    for count, image in enumerate(images[:MAPPED_IMAGES], start=1):
        seen, name = as_seen(image.path, preprocessing), f"tokens-{number}-{count}"
        whole = save_picture(seen, run, name)
        views = [TokenView(block=None, tokens=structure.patches, picture=whole)]
        pixels = torch.from_numpy(preprocessing.load(image.path))[None]
        for index, stage in enumerate(network.block_outputs(pixels)):
            if index in shown and stage.members is not None:
                members = stage.members[0, prefix:, prefix:].numpy()
                drawn = token_picture(seen, members, structure.grid)
                picture = save_picture(drawn, run, f"{name}-{index}")
                views.append(TokenView(block=index, tokens=len(members), picture=picture))
        maps.append(TokenMap(file=short_name(image), views=views))
    return maps


def short_name(image: ImageFile) -> str:
    return printable(f"{image.path.parent.name}/{image.path.name}")


@dataclass(frozen=True)
class RunAnalyser:
    """The first of `entries` is the reference. `check_time` raises an error once that is up."""

    entries: Sequence[Entry]
    measured: Measured
    score: Sequence[ImageFile]
    problem: Problem
    harness: Harness
    run: RunFolder
    check_time: Callable[[], None]

    def analyse(self, shown: Sequence[Variant], with_pictures: bool) -> None:
        """Only those `shown` get pictures. What fails here costs only its part of the report."""
        names, entries = [each.name for each in shown], {each.name: each for each in self.entries}
        for variant in self.measured.variants:
            if variant.role == "baseline" and variant.name not in names:
                continue
            log.info("Analysing %s.", variant.name)
            variant.analysis = analysis = Analysis()
            is_pictured = with_pictures and variant.name in names
            number = names.index(variant.name) + 1 if is_pictured else None
            try:
                self._add_changes(analysis, entries[variant.name], number)
                self._add_breakdown(analysis, entries[variant.name], variant, number)
            except VitedgeError as error:
                log.warning("The analysis of %s is partial. %s", variant.name, error)

    def _scored(self, entry: Entry, variant: Variant) -> ScoredModel:
        return ScoredModel(entry.artifact, self.measured.scored[entry.name], variant)

    def _add_changes(self, analysis: Analysis, entry: Entry, number: int | None) -> None:
        """`number` tells its pictures from another model's, if it gets any."""
        before, after = (self.measured.scored[each.name] for each in (self.entries[0], entry))
        was_right, is_right = before.outcomes.right, after.outcomes.right
        analysis.lost = int((was_right & ~is_right).sum())
        analysis.gained = int((is_right & ~was_right).sum())
        if number is not None:
            analysis.flips = flips(before, after, self.run.path, number)

    def _add_breakdown(
        self, analysis: Analysis, entry: Entry, variant: Variant, number: int | None
    ) -> None:
        # Of several stages, only the answers describe the whole.
        if entry.role == "baseline" or entry.artifact.inner:
            return
        self.check_time()
        if not self.harness.accuracy_only:
            placed = self.harness.place(entry.name, entry.artifact)
            [analysis.operators_ms] = self.harness.call("operators", model=placed)
        scored = self._scored(entry, variant)
        model = scored.load()
        analysis.blocks = block_summaries(model, entry.artifact.manifest.recipe["passes"])
        if entry.role == "reference":
            return
        if number is not None:
            analysis.token_maps = token_maps(model, self.score, self.run.path, number)
        self._add_sensitivities(analysis, model)
        del model
        reference = self._scored(self.entries[0], self.measured.variants[0])
        problem, scratch = replace(self.problem, workspace=None), self.run.scratch(".steps")
        ablation = PassAblation(
            reference, self.score, problem, self.harness, scratch, self.check_time
        )
        analysis.steps, analysis.step_images = ablation.steps(scored)

    def _add_sensitivities(self, analysis: Analysis, model: Model) -> None:
        """On images that do not score, as a reader will choose settings by this."""
        if not (isinstance(model.network, ViT) and self.problem.images):
            return
        affordable = max(int(LAYER_GMACS / model.gmacs()), MIN_LAYER_IMAGES)
        count = min(affordable, MAX_LAYER_IMAGES, len(self.problem.images))
        images = CalibrationImages(self.problem.images, Calibration())
        # From the end, as the images that set a layer's ranges would flatter it.
        start, preprocessing = len(images) - count, model.card.preprocessing
        batches = images.batches(count, preprocessing, "Weighing layers", size=2, start=start)
        analysis.layers, analysis.layer_images = layer_sensitivities(model, batches), count
