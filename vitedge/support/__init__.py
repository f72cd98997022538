"""What every part needs: errors, files, the cache, progress and settings."""
