"""Looking inside a model, and at what a recipe did to it."""
