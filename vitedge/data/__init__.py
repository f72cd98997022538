"""Finding images and labels, giving each image one role, and streaming batches."""
