# For the CNN baselines.
images: 96
range: mse
