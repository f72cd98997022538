"""Measuring on a machine: latency, memory and power. Bundles leave this folder out."""
