# Ranges that minimise the squared error of rounding plus clipping.
images: 96            # set the ranges
pruning_images: 192   # rank and repair what is pruned
draw: by_class        # one of each class in turn; or random
seed: 0
range: mse            # or minmax, or percentile
