"""Bayes factors for effects, by reweighting the fit's draws and umbrella runs."""
