"""Adding to a run's variants where their speed came from, and what they changed."""

from collections.abc import Sequence
from dataclasses import dataclass

from vitedge.analysis import changes
from vitedge.analysis.ablation import STEP_GMACS, PassAblation, ScoredModel
from vitedge.analysis.blocks import block_summaries
from vitedge.analysis.sensitivity import layer_sensitivities
from vitedge.calibrate.images import Calibration, CalibrationImages
from vitedge.data.folders import ImageFile
from vitedge.measure.analysis_schema import Analysis
from vitedge.measure.results import Variant
from vitedge.measure.variants import Entry, Measured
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
    """The first of `entries` is the reference."""

    entries: Sequence[Entry]
    measured: Measured
    score: Sequence[ImageFile]
    pipeline: Pipeline
    harness: Harness
    run: RunFolder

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
            analysis.flips = changes.flips(before, after, self.run.path, number)

    def _add_breakdown(
        self, analysis: Analysis, entry: Entry, variant: Variant, number: int | None
    ) -> None:
        # Of a cascade, only the answers describe the whole.
        if entry.role == "baseline" or entry.artifact.quick:
            return
        if not self.harness.accuracy_only:
            placed = self.harness.place(entry.name, entry.artifact)
            [analysis.operators_ms] = self.harness.call("operators", model=placed)
        scored = self._scored(entry, variant)
        model = scored.load()
        analysis.blocks = block_summaries(model, entry.artifact.manifest.recipe["passes"])
        if entry.role == "reference":
            return
        if number is not None:
            analysis.token_maps = changes.token_maps(model, self.score, self.run.path, number)
        self._add_sensitivities(analysis, model)
        del model
        reference = self._scored(self.entries[0], self.measured.variants[0])
        pipeline, scratch = self.pipeline.with_workspace(None), self.run.scratch(".steps")
        ablation = PassAblation(reference, self.score, pipeline, self.harness, scratch)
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
