"""The kinds of output that a model can have, by the names that a manifest stores."""

from __future__ import annotations

import numpy as np

CLASSES, BINARY, MULTI_LABEL, EMBEDDING = "classes", "binary", "multi-label", "embedding"
OUTPUT_KINDS = CLASSES, BINARY, MULTI_LABEL, EMBEDDING
# Each of these gives an image exactly one class.
ONE_CLASS_KINDS = CLASSES, BINARY
DEFAULT_THRESHOLD = 0.5


def class_logits(logits: np.ndarray) -> np.ndarray:
    """One for each class. A lone logit becomes two, whose softmax is its sigmoid."""
    return np.concatenate([-logits / 2, logits / 2], -1) if logits.shape[-1] == 1 else logits


def sigmoid(logits: np.ndarray) -> np.ndarray:
    chances: np.ndarray = np.exp(-np.logaddexp(0, -logits))
    return chances


def binary_labels(name: str) -> list[str]:
    """The two classes of a lone output. One that is only numbered has the classes 0 and 1."""
    return ["0", "1"] if name in ("0", "LABEL_0") else [f"not {name}", name]
