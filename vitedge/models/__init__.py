"""One interface, with our elastic ViT and any other network behind it; importers; checkpoints."""
