# Ranges that leave out the rarest values of each tail.
images: 96
range: percentile
percentile: 99.999
