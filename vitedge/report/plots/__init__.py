"""Accuracy against cost: what is plotted, and how it is drawn."""
