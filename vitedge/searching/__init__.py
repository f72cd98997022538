"""Finding the recipe that suits a budget, on latency measured at the target."""
