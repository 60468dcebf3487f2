"""Runs a study from one file: calls the library, and reports its results."""
