"""Loading a file's tensors into an architecture, strictly."""

from pathlib import Path

import torch
from torch import Tensor, nn

from vitedge.support.errors import InputError
from vitedge.support.progress import log


class WeightsUnavailableError(InputError):
    """The architecture is known, but its pretrained weights cannot be had."""


def class_count(tensors: dict[str, Tensor], head: str) -> int | None:
    weight = tensors.get(f"{head}.weight")
    return None if weight is None else len(weight)


def fill(module: nn.Module, tensors: dict[str, Tensor], path: Path) -> None:
    wanted = module.state_dict()
    if _is_renamed_copy(tensors, wanted):
        log.warning("%s names its tensors differently; they were matched by order and shape.", path)
        tensors = dict(zip(wanted, tensors.values(), strict=True))
    faults = [f"it lacks '{name}'" for name in wanted if name not in tensors]
    faults += [f"'{name}' has no place in it" for name in tensors if name not in wanted]
    faults += [
        f"'{name}' is {list(tensors[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in tensors and tensors[name].shape != tensor.shape
    ]
    if faults:
        more = f", and {len(faults) - 1} more faults" if len(faults) > 1 else ""
        raise InputError(
            f"{path} does not fit this architecture: {faults[0]}{more}. "
            "Name the architecture that the weights were trained as."
        )
    module.load_state_dict(tensors)


def _is_renamed_copy(tensors: dict[str, Tensor], wanted: dict[str, Tensor]) -> bool:
    """Another library's port: no name in common, but the same kinds and shapes in order."""

    def outline(state: dict[str, Tensor]) -> list[tuple[str, torch.Size]]:
        return [(name.rpartition(".")[2], tensor.shape) for name, tensor in state.items()]

    return tensors.keys().isdisjoint(wanted) and outline(tensors) == outline(wanted)
