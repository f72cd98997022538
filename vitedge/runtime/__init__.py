"""What runs on the device. It is copied into every bundle, so it needs no torch and no vitedge,
uses relative imports only, and stays valid on Python 3.8."""

import os

# The engines read these when they are first imported; a later call misses the first event.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
