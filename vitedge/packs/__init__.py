"""`pack`: just what a device needs of a bundle, for one way of running it."""
