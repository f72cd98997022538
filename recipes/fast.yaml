description: Early, deep token merging and INT8, for a few points of accuracy.
calibration: default
passes:
  - reduce_tokens:
      method: merge
      keep: [0.96, 0.86, 0.745, 0.63, 0.52, 0.42, 0.33, 0.245, 0.175, 0.12, 0.08]
  - quantize: {weights: int8, activations: int8}
