"""Our elastic ViT, a wrapper for other architectures, importers and checkpoints."""
