"""What several of the public functions share."""
