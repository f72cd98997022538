"""The schema of a variant's `analysis`: where its speed came from, and what it changed."""

from typing import Annotated

from pydantic import BaseModel, Field

from vitedge.runtime.inputs.own_outputs import PICTURES_FOLDER

# A page embeds these files, so results from elsewhere must not be able to name any other.
Picture = Annotated[str, Field(pattern=rf"^{PICTURES_FOLDER}/[a-z0-9-]+\.jpg$")]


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
