description: Early token merging, fewer heads and INT8, for a few points of accuracy.
calibration: default
passes:
  - reduce_tokens:
      method: merge
      keep: [1.0, 0.852, 0.699, 0.546, 0.423, 0.301, 0.209, 0.209, 0.117, 0.117, 0.117]
  - prune_heads: {ratio: 0.14}
  - quantize: {weights: int8, activations: int8, mode: auto}
