"""The schemas of a variant's `analysis`, and of `inspection.json`."""

from typing import Annotated

from pydantic import BaseModel, Field

from vitedge.models.card import Source
from vitedge.runtime.inputs.files import PICTURES_FOLDER
from vitedge.runtime.inputs.preprocessing import Preprocessing

# A page embeds these files, so results from elsewhere must not be able to name any other.
Picture = Annotated[str, Field(pattern=rf"^{PICTURES_FOLDER}/[a-z0-9-]+\.jpg$")]
FORMAT_VERSION = 1
INSPECTION_FILE = "inspection.json"
INSPECTION_PAGE = "inspection.html"
Grid = list[list[float]]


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


class Mistake(BaseModel):
    """A defect that `passed`, or a good part that did not."""

    file: str
    truth: str
    label: str
    passed: bool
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

    format_version: int = FORMAT_VERSION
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
