"""A user's own PyTorch objects: transforms, data sets and loaders, and a bundle as a module."""
