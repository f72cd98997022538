"""Loading a weights file into an architecture, strictly and without running its code."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from vitedge.errors import InputError
from vitedge.progress import log


def read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check its path.")
    refusal = InputError(
        f"{path} is damaged or not a plain dictionary of tensors, and vitedge runs no code from "
        "a file. Save `model.state_dict()` alone, with safetensors or torch.save."
    )
    try:
        if path.suffix.lower() == ".safetensors":
            tensors = load_file(path)
        else:
            tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling damaged bytes can raise nearly anything
        raise refusal from error
    if not isinstance(tensors, dict) or not tensors:
        raise refusal
    if not all(isinstance(name, str) and torch.is_tensor(item) for name, item in tensors.items()):
        raise refusal
    return tensors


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
