"""Logistic mixed models with one grouping factor, by the Laplace approximation, as in lme4."""
