description: Early token merging, fewer heads and units, and INT8, for a few points of accuracy.
calibration: default
passes:
  - reduce_tokens:
      method: merge
      keep: [1.0, 1.0, 0.668, 0.668, 0.485, 0.362, 0.362, 0.117, 0.117, 0.117, 0.117]
  - prune_heads: {ratio: 0.11}
  - prune_mlp: {ratio: 0.14}
  - quantize: {weights: int8, activations: int8, mode: auto}
