"""Choosing calibration images, and gathering statistics from them one batch at a time."""
