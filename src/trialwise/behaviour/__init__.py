"""Analyses that need no learning model. Each returns a tidy table."""
