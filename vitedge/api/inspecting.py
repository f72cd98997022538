"""`inspect`: what a model holds."""

from pydantic import BaseModel

from vitedge.api.arguments import PathLike, as_path
from vitedge.models.card import Source
from vitedge.models.loading import load_model_or_architecture
from vitedge.models.structure import ViTStructure
from vitedge.runtime.preprocessing import Preprocessing


class BlockSummary(BaseModel):
    """Token counts include the class token and other prefix tokens."""

    heads: int
    mlp_width: int
    tokens_in: int
    tokens_out: int


class Inspection(BaseModel):
    """`gmacs` counts every block in full, as papers do. `gmacs_exported` counts what runs.

    `blocks` is empty unless the model is a plain Vision Transformer. `float_layers` are those
    that an INT8 model keeps in float.
    """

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


def inspect_model(model: PathLike, *, weights: PathLike | None = None) -> Inspection:
    loaded = load_model_or_architecture(model, as_path(weights))
    card, structure = loaded.card, loaded.network.structure
    inspection = Inspection(
        parameters=loaded.parameters,
        gmacs=loaded.gmacs(),
        gmacs_exported=loaded.gmacs(trimmed=True),
        precision=loaded.precision,
        classes=len(card.labels),
        preprocessing=card.preprocessing,
        source=card.source,
        steps=[name for step in card.steps for name in step],
    )
    if isinstance(structure, ViTStructure):
        counts = structure.token_counts()
        inspection.blocks = [
            BlockSummary(
                heads=block.heads,
                mlp_width=block.mlp_width,
                tokens_in=counts[index],
                tokens_out=counts[index + 1],
            )
            for index, block in enumerate(structure.blocks)
        ]
        if structure.quantized:
            names = structure.linear_names()
            inspection.float_layers = [name for name in names if name not in structure.quantized]
    return inspection
