description: FP8 weights and activations, and nothing removed. For TensorRT on Thor, or Ada and later.
calibration: default
passes:
  - quantize: {weights: fp8, activations: fp8, mode: auto}
