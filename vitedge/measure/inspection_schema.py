"""The schema of `inspection.json`: what a model holds, and what goes on inside it."""

from pydantic import BaseModel

from vitedge.measure.analysis_schema import BlockSummary
from vitedge.models.card import Source
from vitedge.runtime.inputs.preprocessing import Preprocessing

FORMAT_VERSION = 1
INSPECTION_FILE = "inspection.json"
INSPECTION_PAGE = "inspection.html"
Grid = list[list[float]]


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
