"""Estimation algorithms. Each returns arrays, which `fitting` labels."""
