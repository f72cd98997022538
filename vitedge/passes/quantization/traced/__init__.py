"""Quantizing a traced network: a CNN, a hybrid, or a transformer that our ViT cannot hold."""
