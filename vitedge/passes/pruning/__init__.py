"""The machinery of `prune_heads`, `prune_mlp` and `low_rank`."""
