description: 4-bit weights by GPTQ, for a device short of memory. Needs vitedge[small].
calibration: default
passes:
  - quantize_weights: {weights: int4, method: gptq, group: 64}
