"""Defaults that several parts share."""

RECIPE = "balanced"
TARGET = "onnxruntime"
BASELINES = ("mobilenetv3_large_100", "efficientnet_b0")
TIMED_RUNS = 100
DEMO_FOLDER = "runs/demo"
# A camera's width and height.
FRAME_SIZE = 1280, 720
