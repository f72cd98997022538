description: Late token merging and INT8, for a point of accuracy at most. The default.
calibration: default
passes:
  - reduce_tokens:
      method: merge
      # Each cut takes time, so there are two, and late ones lose least.
      keep: [1.0, 1.0, 1.0, 1.0, 0.668, 0.668, 0.668, 0.362, 0.362, 0.362, 0.362]
  - quantize: {weights: int8, activations: int8, mode: auto}
