description: INT8 weights and activations, and nothing removed. Works on any model.
calibration: default
passes:
  - quantize: {weights: int8, activations: int8, mode: auto}
