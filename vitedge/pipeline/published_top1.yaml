# ImageNet-1k top-1 at the training size, from timm's results-imagenet.csv.
efficientnet_b0.ra_in1k: 77.70
efficientnet_b2.ra_in1k: 79.32
efficientnet_b3.ra2_in1k: 81.47
efficientnet_b4.ra2_in1k: 82.66
mobilenetv2_100.ra_in1k: 72.91
mobilenetv3_large_100.ra_in1k: 75.78
mobilenetv3_small_100.lamb_in1k: 67.64
mobilenetv4_conv_medium.e500_r224_in1k: 79.09
mobilenetv4_conv_medium.e500_r256_in1k: 79.92
mobilenetv4_conv_small.e2400_r224_in1k: 73.76
resnet50.a1_in1k: 80.38
tf_efficientnet_lite0.in1k: 74.85
tf_efficientnet_lite1.in1k: 76.67
tf_efficientnet_lite2.in1k: 77.47
