"""Builds the hierarchical model's design matrices, priors and contrasts from formulas."""
