"""What every target offers."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from pydantic import BaseModel

from vitedge.runtime.engine import Engine

if TYPE_CHECKING:
    from vitedge.quant.linear import ActivationMode
    from vitedge.quant.scheme import Scheme


class Conditions(BaseModel):
    """Where figures were measured."""

    target: str
    engine: str
    device: str
    features: list[str]
    system: str
    threads: int


class Target(Protocol):
    name: str
    best_mode: "ActivationMode"

    @property
    def scheme(self) -> "Scheme":
        """How a model must be quantized to be right and fast here."""

    def conditions(self, threads: int | None) -> Conditions: ...

    def check_graph(self, model_file: Path) -> dict[str, int]:
        """Refuse a file that would not run as intended, or give what was found."""

    def load(self, model_file: Path, threads: int) -> Engine: ...

    def peak_memory(self, model_file: Path, threads: int, batch_size: int) -> int | None:
        """Bytes, in a process that only loads and runs this file."""
