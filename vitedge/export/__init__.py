"""From a model to a verified ONNX file, and the bundle around it."""
