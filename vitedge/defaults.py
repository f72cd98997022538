"""Defaults that the API and the command line share."""

RECIPE = "balanced"
TARGET = "onnxruntime"
BASELINES = ("mobilenetv3_large_100", "efficientnet_b0")
SEARCH_MINUTES = 30
TIMED_RUNS = 100
INSPECTED_IMAGES = 48
FRAME_SIZE = (1280, 720)
DEMO_FOLDER = "runs/demo"
