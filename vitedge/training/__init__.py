"""Fitting weights to the user's images."""
