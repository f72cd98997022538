"""Predicting with a bundle."""
