"""Errors, array types and display helpers, which every layer uses."""
