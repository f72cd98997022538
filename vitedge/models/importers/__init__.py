"""One importer for each library. Each checks our logits against the source model."""
