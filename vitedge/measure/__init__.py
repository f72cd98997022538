"""Accuracy with intervals, paired timing, and the results that record them."""
