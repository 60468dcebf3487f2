"""Second-level (group) statistics, on one or two images per participant."""
