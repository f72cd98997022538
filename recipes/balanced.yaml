description: Token merging and INT8, for about a point of accuracy at most. The default.
calibration: default
passes:
  - reduce_tokens:
      method: merge
      keep: [1.0, 0.98, 0.95, 0.92, 0.88, 0.83, 0.77, 0.65, 0.49, 0.29, 0.12]
  - quantize: {weights: int8, activations: int8}
