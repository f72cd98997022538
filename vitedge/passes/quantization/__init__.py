"""The machinery of `quantize` and `quantize_weights`."""
