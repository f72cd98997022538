description: Late token merging and INT8, for a point of accuracy at most. The default.
calibration: default
passes:
  - reduce_tokens:
      method: merge
      # Each cut takes time, so there are few, and late ones lose least.
      keep: [1.0, 1.0, 0.92, 0.92, 0.92, 0.775, 0.775, 0.61, 0.45, 0.265, 0.12]
  - quantize: {weights: int8, activations: int8, mode: auto}
