description: Late token merging and INT8, for a point of accuracy at most. The default.
calibration: default
passes:
  - reduce_tokens:
      method: merge
      # Each cut takes time, so there are few, and late ones lose least.
      keep: [1.0, 1.0, 0.913, 0.913, 0.913, 0.73, 0.73, 0.607, 0.423, 0.24, 0.117]
  - quantize: {weights: int8, activations: int8, mode: auto}
