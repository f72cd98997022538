"""The schemas of `results.json` and `inspection.json`. What was not measured is null."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from vitedge.deploy.conditions import BuiltEngine, Conditions
from vitedge.models.card import Source
from vitedge.runtime.decoding import MAX_FALSE_REJECTS
from vitedge.runtime.engines import ONNXRUNTIME
from vitedge.runtime.inputs.files import PICTURES_FOLDER
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.manifest import read_versioned_json
from vitedge.support.messages import InputError, encodable
from vitedge.tasks.figures import (
    AnomalyFigures,
    ClassFigures,
    GateFigures,
    Interval,
    Metrics,
    Rate,
    Scores,
)
from vitedge.version import __version__

# A page embeds these files, so results from elsewhere must not be able to name any other.
Picture = Annotated[str, Field(pattern=rf"^{PICTURES_FOLDER}/[a-z0-9-]+\.jpg$")]
INSPECTION_VERSION = 1
INSPECTION_FILE = "inspection.json"
INSPECTION_PAGE = "inspection.html"
Grid = list[list[float]]
FORMAT_VERSION = 3
RESULTS_FILE = "results.json"
EARLIER_SOURCE = r"Images in .+; those in (.+)/(?:val\w*|test) score it|(.+) was split by "
# The test images confirm the pick, are too few to, or refute it. Or it is the original.
Decision = Literal["ship", "unproved", "ship-nothing", "keep-original"]
Role = Literal["reference", "compressed", "baseline"]
# It may quote a file's name, which need not be UTF-8.
Text = Annotated[str, BeforeValidator(lambda text: encodable(text) if type(text) is str else text)]


class Step(BaseModel):
    """One row of the ablation: the model after `passes` and all earlier ones.

    The first and the last have the run's own times. `gain` is the speed-up over the step before.
    """

    passes: list[str]
    gmacs: float
    size_mb: float
    latency_ms: float | None = None
    speedup: float | None = None
    speedup_ci: tuple[float, float] | None = None
    gain: float | None = None
    gain_ci: tuple[float, float] | None = None
    drop: float | None = None
    drop_ci: tuple[float, float] | None = None
    agreement: float | None = None


class LayerSensitivity(BaseModel):
    """The KL divergence from quantizing this layer alone, and from adding noise to its output."""

    name: str
    quantized: bool
    rounding: float
    noise: float


class BlockSummary(BaseModel):
    """Token counts include the class token and other prefix tokens.

    `origin` is the block's index in the model that the run was given. `ranks` are those of its
    factored layers.
    """

    heads: int
    mlp_width: int
    tokens_in: int
    tokens_out: int
    origin: int
    parameters: int
    gmacs: float
    ranks: dict[str, int] = {}


class Flip(BaseModel):
    """An image that only one of the reference and this model gets right."""

    file: str
    truth: str
    before: str
    after: str
    picture: Picture


class Pictured(BaseModel):
    """An image that `passed`, or did not."""

    file: str
    truth: str
    label: str
    passed: bool
    picture: Picture


class Segmented(BaseModel):
    """An image under its mask, the reference's map, and then that of any other model.

    Each of those models has the percentage `pixels_right`.
    """

    file: str
    pixels_right: list[float]
    picture: Picture


class TokenView(BaseModel):
    """`block` is null for the image as it enters."""

    block: int | None
    tokens: int
    picture: Picture


class TokenMap(BaseModel):
    file: str
    views: list[TokenView]


class Analysis(BaseModel):
    """`lost` and `gained` count right answers. `steps` were scored on `step_images` images."""

    operators_ms: dict[str, float] = {}
    blocks: list[BlockSummary] = []
    steps: list[Step] = []
    step_images: int = 0
    layers: list[LayerSensitivity] = []
    layer_images: int = 0
    lost: int = 0
    gained: int = 0
    flips: list[Flip] = []
    token_maps: list[TokenMap] = []


class Outliers(BaseModel):
    """A layer's input. `ratio` is `peak` over the root mean square, and `channel` holds the peak.

    `channels` counts those whose own peak is over six times the median channel's.
    """

    layer: str
    peak: float
    ratio: float
    channel: int
    channels: int


class Rollout(BaseModel):
    """Attention rollout of one image. `shares` is the grid of patches, and sums to 1."""

    file: str
    shares: Grid


class PositionSimilarity(BaseModel):
    """The cosine similarity of one patch's position embedding with each patch's."""

    row: int
    column: int
    cosines: Grid


class Inspection(BaseModel):
    """`gmacs` counts every block in full, as papers do. `gmacs_exported` counts what runs.

    `blocks` is empty unless the model is a plain Vision Transformer. `float_layers` are those
    that an INT8 model keeps in float. The fields from `images` on are filled only with images,
    and those for heads have a row for each block.
    """

    format_version: int = INSPECTION_VERSION
    parameters: int
    gmacs: float
    gmacs_exported: float
    precision: str
    classes: int
    preprocessing: Preprocessing
    source: Source
    steps: list[str]
    blocks: list[BlockSummary] = []
    float_layers: list[str] = []
    position_similarity: list[PositionSimilarity] = []
    filter_variance: list[float] = []
    images: int = 0
    attention_distance_px: Grid = []
    head_importance: Grid = []
    rollouts: list[Rollout] = []
    outliers: list[Outliers] = []


class Latency(BaseModel):
    """Milliseconds for one batch, without preprocessing."""

    p50: float
    p90: float
    p99: float
    mean: float


class CascadeFigures(BaseModel):
    """`passed_on` is a share of 1. `worst_ms` is the median time of both stages together."""

    quick_source: str
    quick_licence: str | None
    threshold: float
    passed_on: float | None = None
    worst_ms: float | None = None


def typical_ms(row: "Variant | Timing") -> float | None:
    """What it is judged by. A cascade's median is just its quick stage, so that has its mean."""
    if not row.latency_ms:
        return None
    return row.latency_ms.mean if row.cascade else row.latency_ms.p50


def worst_ms(row: "Variant") -> float | None:
    """What `max_latency` bounds."""
    return row.cascade.worst_ms if row.cascade else typical_ms(row)


def varies_by_image(row: "Variant | Timing") -> bool:
    """Its `typical_ms` is then a mean."""
    return row.cascade is not None


class Power(BaseModel):
    """The mean of `samples` readings of the sum of `rails`. Idle power is part of it."""

    watts: float
    millijoules_per_image: float
    rails: list[str]
    samples: int
    peak_temperature_c: float | None
    gpu_mhz: float | None


class Sustained(BaseModel):
    """A run under sustained camera load. `missed` counts the frames that were late or `dropped`.

    `slowdown` is the time per frame in the last tenth of the run, divided by that in the first.
    It was `throttled` if the limit of one of the board's clocks moved.
    """

    seconds: float
    rate: float | None
    deadline_ms: float | None
    frame_size: tuple[int, int]
    frames: int
    dropped: int
    missed: int | None
    frame_to_decision_ms: dict[Literal["p50", "p90", "p99", "max"], float]
    slowdown: float
    memory_growth_mb: float | None
    start_temperature_c: float | None
    peak_temperature_c: float | None
    power: Power | None
    throttled: bool = False


class Timing(BaseModel):
    """`throughput` is images a second at `typical_ms`. A megabyte is a million bytes.

    `speedup` is against the first model of the timing. `latency_ci` is the interval of the median
    or, for a cascade, of its worst case.
    """

    name: str
    latency_ms: Latency
    throughput: float
    batch_size: int
    runs: int
    size_mb: float
    peak_memory_mb: float | None
    conditions: Conditions
    gpu_memory_mb: float | None = None
    power: Power | None = None
    built_engine: BuiltEngine | None = None
    sustained: Sustained | None = None
    cascade: CascadeFigures | None = None
    target: str | None = None
    precision: str | None = None
    latency_ci: Interval | None = None
    speedup: float | None = None
    speedup_ci: Interval | None = None
    warnings: list[str] = []


class VideoFigures(BaseModel):
    """`frames` counts those that were classified. `fps` includes the time to decode them."""

    stride: int
    frames: int
    frame_top1: float
    fps: float | None


class Evaluation(Metrics):
    """With `video`, the other figures count whole clips. `passed_on` is a cascade's share."""

    conditions: Conditions
    warnings: list[Text]
    video: VideoFigures | None = None
    passed_on: float | None = None


class Variant(Scores):
    """One exported model. `bundle` is relative to the run folder.

    Its accuracy, on so many `images`, is always measured; a figure from elsewhere is only ever in
    `published_top1`. `drop` is in points of `metric` against the reference. `source` names the
    pretrained weights that it was made from, which for a student are not the reference's.

    `mistakes` are some of the defects that passed and of the good parts that did not. An anomaly
    model also shows some defects that it `caught`, and a segmenter some images that it `segmented`.
    """

    name: str
    role: Role
    bundle: str | None
    precision: str
    parameters: int
    gmacs: float | None
    gmacs_exported: float | None
    size_mb: float
    sha256: str
    target: str | None = None
    source: str | None = None
    licence: str | None = None
    is_student: bool = False
    accuracy_source: Literal["measured", "published"] | None = None
    published_top1: float | None = None
    images: int | None = None
    drop: float | None = None
    drop_ci: Interval | None = None
    agreement: float | None = None
    latency_ms: Latency | None = None
    latency_ci: Interval | None = None
    throughput: float | None = None
    speedup: float | None = None
    speedup_ci: Interval | None = None
    peak_memory_mb: float | None = None
    gpu_memory_mb: float | None = None
    power: Power | None = None
    built_engine: BuiltEngine | None = None
    cascade: CascadeFigures | None = None
    collapsed: bool = False
    note: str | None = None
    calibration_error: float | None = None
    gate: GateFigures | None = None
    anomaly: AnomalyFigures | None = None
    unknown: Rate | None = None
    too_many_unknown: bool = False
    mistakes: list[Pictured] = Field(default_factory=list)
    caught: list[Pictured] = Field(default_factory=list)
    segmented: list[Segmented] = Field(default_factory=list)
    classes: list[ClassFigures] = Field(default_factory=list)
    analysis: Analysis | None = None

    def rename_sources(self, rename: Callable[[str], str]) -> None:
        self.source = self.source and rename(self.source)
        if self.cascade:
            self.cascade.quick_source = rename(self.cascade.quick_source)

    def stage_figures(self) -> dict[str, float | None]:
        """Null for a single model."""
        return {key: getattr(self.cascade, key, None) for key in ("passed_on", "worst_ms")}


class Budget(BaseModel):
    """`met` is null when no budget was set, and else says whether all of its parts hold.

    It is `proved` if their whole intervals do. If not, `images_to_prove` would be enough to score.
    """

    max_drop: float | None = None
    max_class_drop: float | None = None
    max_escape: float | None = None
    max_false_rejects: float | None = None
    max_latency: float | None = None
    met: bool | None = None
    proved: bool | None = None
    images_to_prove: int | None = None


class DataUsed(BaseModel):
    """`digest` is a hash of the test images' contents and classes, but not their paths.

    `source` is the run's `--data`.
    """

    description: Text
    source: Text | None = None
    scoring_images: int
    fitting_images: int
    digest: str | None = None
    validation_images: int = 0
    group_by: str | None = None


class Choice(BaseModel):
    """The model that was `picked` among so many `rows`, on `images` that do not score.

    It `is_sure` if those showed, allowing for that number, that it is not far past the budget.
    `baseline` is the one that did best there.
    """

    picked: str
    rows: int = 1
    images: int = 0
    is_sure: bool = False
    baseline: str | None = None


class Candidate(BaseModel):
    """Estimates, from the latency model and from images that do not score.

    `drop_bound` is `drop` with the margin; both are null unless the subnet was judged. `divergence`
    is the KL divergence expected of a plain ViT before any distillation, and null for other
    families, whose `latency_ms` is timed. `recipe` is a file in the run folder.
    """

    recipe: str
    latency_ms: float
    divergence: float | None = None
    drop: float | None = None
    drop_bound: float | None = None
    agreement: float | None = None


class SearchRecord(BaseModel):
    """`front` is the Pareto front, slowest first. `winner` is the bundle.

    With `fitted_head`, the model lacked the classes, and the original is the model with a new head.
    `judges` are the models whose answers stood in for labels, to tell what a student loses.
    Time or Ctrl-C left the `baselines_cut_short` untrained, or without one of their rows.
    """

    winner: Candidate
    front: list[Candidate]
    judged_by: Literal["answers", "labels"]
    judging_images: int
    probes: int
    time_budget_s: float
    seconds: float
    fitted_head: bool = False
    judges: list[str] = []
    was_interrupted: bool = False
    baselines_cut_short: list[str] = []


class Results(BaseModel):
    """`reference`, `chosen` and `recommended` are names of variants.

    `chosen` is the model in `bundle/`. `recommended` is the one that the verdict favours, which
    may be a baseline, and is the original where no other is. `target` is what the models were made
    for, and `conditions` where they were measured.
    """

    format_version: int = FORMAT_VERSION
    vitedge_version: str = __version__
    model: str
    target: str = ONNXRUNTIME.name
    verdict: str
    reference: str
    chosen: str
    recommended: str
    decision: Decision | None = None
    choice: Choice | None = None
    budget: Budget = Budget()
    variants: list[Variant]
    conditions: Conditions
    batch_size: int = 1
    timed_runs: int | None = None
    data: DataUsed | None = None
    search: SearchRecord | None = None
    warnings: list[Text] = []
    command: str | None = None
    finished: str | None = None
    packages: dict[str, str] = {}

    @model_validator(mode="after")
    def _check_variant_names(self) -> Self:
        for name in (self.reference, self.chosen, self.recommended):
            if all(variant.name != name for variant in self.variants):
                raise ValueError(f"`variants` lacks '{name}'")
        return self

    @model_validator(mode="after")
    def _upgrade(self) -> Self:
        """Earlier releases recorded only the run's target, and had no limit on false rejects.

        They named their data only in words.
        """
        if self.format_version < 3 and self.data:
            said = re.match(EARLIER_SOURCE, self.data.description)
            self.data.source = (said[1] or said[2]) if said else None
        for variant in self.variants:
            variant.target = variant.target or self.target
        if self.budget.max_escape and not self.budget.max_false_rejects:
            self.budget.max_false_rejects = MAX_FALSE_REJECTS
        return self

    @property
    def picked(self) -> Variant:
        """What the verdict is about."""
        return self.variant(self.choice.picked if self.choice else self.recommended)

    @property
    def metric(self) -> str:
        """What drops and the budget are in points of."""
        return self.variant(self.reference).metric

    def variant(self, name: str) -> Variant:
        return {variant.name: variant for variant in self.variants}[name]


def load_results(run: str | Path) -> Results:
    """Read a run folder, or its `results.json`."""
    if not isinstance(run, str | os.PathLike):
        raise InputError(
            f"The run is given as a {type(run).__name__}. Give the path of its folder."
        )
    path = Path(run, RESULTS_FILE) if Path(run).is_dir() else Path(run)
    if not path.exists():
        raise InputError(
            f"{path} is missing, so this is no run, or one that has not finished. Give the --out "
            "of a run; its own command resumes one that was stopped."
        )
    try:
        return Results.model_validate(read_versioned_json(path, FORMAT_VERSION))
    except ValidationError as error:
        first = error.errors()[0]
        field, why = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        cause = f"has no usable `{field}` ({why})" if field else f"is damaged ({why})"
        raise InputError(f"{path} {cause}. Remove it and run again.") from error
