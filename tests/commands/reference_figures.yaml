# How close each recipe keeps real weights to their own float answers, on 100 ImageNet photos, with
# the calibration `quick`: the answers that agree, and the mean KL divergence. Bad results are here
# too. A failing test prints what it found; change a figure only with the reason in the commit.
deit_small_patch16_224:
  balanced for onnxruntime: {agreement: 99, kl: 0.0184}
  int8 for openvino: {agreement: 97, kl: 0.0141}
vit_tiny_patch16_224:
  int8 for onnxruntime: {agreement: 90, kl: 0.0172}
  fast for onnxruntime: {agreement: 62, kl: 1.2017}
  small for onnxruntime: {agreement: 86, kl: 0.1074}
  jetson for jetson-orin-nano: {agreement: 88, kl: 0.0558}
mobilenetv2_100:
  int8 for onnxruntime: {agreement: 98, kl: 0.0048}
  int8 for jetson-orin-nano: {agreement: 97, kl: 0.0044}
mobilenetv3_large_100:
  int8 for onnxruntime: {agreement: 95, kl: 0.0267}
efficientnet_b0:
  int8 for onnxruntime: {agreement: 97, kl: 0.027}
