"""Views of saved results. They compute nothing that `results.json` does not hold."""
