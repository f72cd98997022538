description: As small as your own classes allow, decided on the training images. Needs labels.
calibration: default
passes:
  - shrink: {}
