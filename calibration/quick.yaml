# A third of the default's images, for trying a recipe out.
images: 32
pruning_images: 64
