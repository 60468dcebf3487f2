"""Estimates a model's parameters from trials."""
