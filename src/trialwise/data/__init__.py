"""Reads and validates trial tables, rejecting those that could silently give wrong results."""
