"""Files on disk: atomic output, locks, scratch directories and the cache."""
