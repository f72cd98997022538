"""The machinery of `prune_heads` and `prune_mlp`."""
