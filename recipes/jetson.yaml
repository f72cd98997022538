description: A few deep token cuts and INT8, for TensorRT on a Jetson.
calibration: default
passes:
  - reduce_tokens:
      method: merge
      keep: [1.0, 1.0, 1.0, 0.811, 0.811, 0.811, 0.485, 0.485, 0.485, 0.158, 0.158]
  - quantize: {weights: int8, activations: int8, mode: auto}
