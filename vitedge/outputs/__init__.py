"""What a model's output means: its loss, its divergence from a teacher, and its metrics.

Other code asks `card.output`. Importing this package loads no torch, so that a bundle can be
scored without it. A device reads outputs with `decode`, in `runtime/inference/predictions.py`.
"""
