"""Figures of the tables that analyses return. Each function returns a Matplotlib `Figure`."""

from trialwise.plots.behaviour import balance, coefficients, curve, measure, scatter, stay
from trialwise.plots.fits import comparison, differences, posteriors

__all__ = [
    "balance",
    "coefficients",
    "comparison",
    "curve",
    "differences",
    "measure",
    "posteriors",
    "scatter",
    "stay",
]
