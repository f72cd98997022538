"""`load_model`: a bundle as a PyTorch module."""

import os
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.models import loading
from vitedge.models.card import Card
from vitedge.models.model import CHECKPOINT_FOLDER, weights_sha256
from vitedge.models.wrapped import Wrapped
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.inputs.images import to_rgb
from vitedge.runtime.manifest import find_bundle
from vitedge.support.messages import InputError


class LoadedModel(nn.Module):
    """From a batch of pixels to logits, or to embeddings. `transform` prepares one Pillow image."""

    def __init__(self, artifact: Artifact, network: nn.Module, card: Card | None = None) -> None:
        super().__init__()
        self.card, self.loaded_sha256 = card, card and weights_sha256(network)
        self.network, self.labels = network, list(artifact.manifest.labels)
        self._preprocessing = artifact.manifest.preprocessing

    def forward(self, pixels: Tensor) -> Tensor:
        outputs: Tensor = self.network(pixels)
        return outputs

    def transform(self, image: Image.Image) -> Tensor:
        return torch.from_numpy(self._preprocessing.apply(to_rgb(image, self._preprocessing.bits)))


class _OnnxFile(nn.Module):
    """For a model that PyTorch has no form of. No gradient passes it."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__()
        self._run = CpuSession.of(artifact.model_file, artifact.manifest.deployment)

    def forward(self, pixels: Tensor) -> Tensor:
        rows = map(self._run.run_one, pixels.detach().float().cpu().contiguous().numpy())
        return torch.stack([torch.from_numpy(row) for row in rows]).to(pixels.device)


def load_model(bundle: str | os.PathLike[str]) -> nn.Module:
    """The model of a bundle, or of a run folder, in evaluation mode and with its weights frozen.

    It has the bundle's `labels`, and a `transform` for one Pillow image. A quantized model gives
    the quantized answers. Of several stages it is the last.
    """
    if not (folder := find_bundle(bundle) or find_bundle(Path(bundle).expanduser())):
        raise InputError(
            f"{bundle} is not a bundle: it has no manifest.json. Give the `out` of a run."
        )
    artifact = open_artifact(folder)
    model = loading.load_model(folder) if (folder / CHECKPOINT_FOLDER).is_dir() else None
    if model is None or (model.scheme and isinstance(model.network, Wrapped)):
        return LoadedModel(artifact, _OnnxFile(artifact)).eval()
    return LoadedModel(artifact, model.network, model.card).eval()
