description: 4-bit weights and INT8 activations, then training to win back what they cost.
calibration: default
passes:
  - quantize: {weights: int4, activations: int8, mode: auto}   # or weights: int8
  - qat: {epochs: 4}
