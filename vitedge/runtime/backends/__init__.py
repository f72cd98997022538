"""One backend for each inference engine."""
