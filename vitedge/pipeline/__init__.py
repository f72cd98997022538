"""Reading recipes, running them, and the run folder and baselines around that."""
