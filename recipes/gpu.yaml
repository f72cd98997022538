description: The token cuts of `jetson`, left in FP16. For any GPU target.
calibration: default
passes:
  - reduce_tokens:
      method: merge
      keep: [1.0, 1.0, 1.0, 0.811, 0.811, 0.811, 0.485, 0.485, 0.485, 0.158, 0.158]
