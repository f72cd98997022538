"""Finding, decoding and preprocessing images, camera frames and clips."""
