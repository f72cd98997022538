description: Early token merging, fewer heads and INT8, for a few points of accuracy.
calibration: default
passes:
  - reduce_tokens:
      method: merge
      keep: [1.0, 0.855, 0.715, 0.57, 0.45, 0.345, 0.245, 0.245, 0.145, 0.145, 0.06]
  - prune_heads: {ratio: 0.14}
  - quantize: {weights: int8, activations: int8, mode: auto}
