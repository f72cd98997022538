# Ranges from the least to the greatest value seen. Nothing that calibration saw is clipped.
images: 96
range: minmax
