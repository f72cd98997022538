"""The public functions, one for each command. Each checks all of its input before long work."""
