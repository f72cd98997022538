"""What a candidate loses."""
