"""A traced network as an ONNX graph: tidying it, running it in PyTorch, and its quantized form."""
