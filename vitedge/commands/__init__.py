"""Each command, beside its public function. Each checks all of its input before long work."""
