"""Ways to move through the search space."""
