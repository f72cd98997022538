"""Adding to a run's variants where their speed came from, and what they changed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vitedge.analysis import changes
from vitedge.analysis.ablation import STEP_GMACS, PassAblation, ScoredModel
from vitedge.analysis.blocks import block_summaries
from vitedge.analysis.sensitivity import layer_sensitivities
from vitedge.calibrate.images import Calibration, CalibrationImages
from vitedge.data.folders import ImageFile
from vitedge.measure.analysis_schema import Analysis
from vitedge.measure.comparison import Comparison, Entry
from vitedge.measure.results import Variant
from vitedge.models.model import Model
from vitedge.pipeline.build import Pipeline
from vitedge.pipeline.run_folder import RunFolder
from vitedge.support.errors import VitedgeError
from vitedge.support.progress import log
from vitedge.targets.harness import Harness

LAYER_GMACS = 200
MIN_LAYER_IMAGES, MAX_LAYER_IMAGES = 8, 32
# Making, exporting and timing the steps, and weighing the layers, in passes of the original.
FIXED_COST = 450


def analysis_cost(model: Model, scoring_images: int) -> float:
    """About what it takes for a recipe of a few passes, in passes of the original over an image."""
    return FIXED_COST + min(STEP_GMACS / model.gmacs(), 2 * scoring_images)


@dataclass(frozen=True)
class RunAnalyser:
    """`entries` are the reference and then the compressed models."""

    entries: Sequence[Entry]
    comparison: Comparison
    score: Sequence[ImageFile]
    pipeline: Pipeline
    harness: Harness
    run: RunFolder

    def analyse(self, pictured: Variant | None) -> None:
        """What fails here costs only its part of the report."""
        for entry, variant in zip(self.entries, self.comparison.variants, strict=False):
            log.info("Analysing %s.", entry.name)
            variant.analysis = analysis = Analysis()
            try:
                self._fill(analysis, entry, variant is pictured)
            except VitedgeError as error:
                self.comparison.warnings.append(f"The analysis of {entry.name} is partial. {error}")

    @cached_property
    def _truth(self) -> np.ndarray:
        card = self.entries[0].artifact.manifest
        return np.array(card.truth(self.score))

    def _scored(self, entry: Entry) -> ScoredModel:
        return ScoredModel(entry.artifact, self.comparison.answers[entry.name].predicted)

    def _fill(self, analysis: Analysis, entry: Entry, with_pictures: bool) -> None:
        reference, scored = self._scored(self.entries[0]), self._scored(entry)
        # Of a cascade, only the answers describe the whole.
        is_single = not entry.artifact.quick
        if is_single and not self.harness.accuracy_only:
            placed = self.harness.place(entry.name, entry.artifact)
            [analysis.operators_ms] = self.harness.call("operators", model=placed)
        model = scored.load()
        if is_single:
            analysis.blocks = block_summaries(model, entry.artifact.manifest.recipe["passes"])
        if entry.role == "reference":
            return
        was_right, is_right = reference.predicted == self._truth, scored.predicted == self._truth
        analysis.lost = int((was_right & ~is_right).sum())
        analysis.gained = int((is_right & ~was_right).sum())
        if with_pictures:
            answers = (self.comparison.answers[each.name] for each in (self.entries[0], entry))
            before, after = answers
            where = model.card.labels, self.run.path
            analysis.flips = changes.flips(self.score, self._truth, before, after, *where)
        if not is_single:
            return
        if with_pictures:
            analysis.token_maps = changes.token_maps(model, self.score, self.run.path)
        self._add_sensitivities(analysis, model)
        del model
        pipeline, scratch = self.pipeline.with_workspace(None), self.run.scratch(".steps")
        ablation = PassAblation(reference, self.score, self._truth, pipeline, self.harness, scratch)
        analysis.steps, analysis.step_images = ablation.steps(scored)

    def _add_sensitivities(self, analysis: Analysis, model: Model) -> None:
        """On images that do not score, as a reader will choose settings by this."""
        if not (model.network.has_tokens and self.pipeline.images):
            return
        affordable = max(int(LAYER_GMACS / model.gmacs()), MIN_LAYER_IMAGES)
        count = min(affordable, MAX_LAYER_IMAGES, len(self.pipeline.images))
        images = CalibrationImages(self.pipeline.images, Calibration())
        # From the end, as the images that set a layer's ranges would flatter it.
        start, preprocessing = len(images) - count, model.card.preprocessing
        batches = images.batches(count, preprocessing, "Weighing layers", size=2, start=start)
        analysis.layers, analysis.layer_images = layer_sensitivities(model, batches), count
