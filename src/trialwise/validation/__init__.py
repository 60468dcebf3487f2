"""Recovery, power, calibration, predictive checks, sensitivity and conformance."""
