"""The first-level (within-participant) GLM: from signals and events to contrast maps."""
