"""Measures of behaviour that several task kinds share."""
