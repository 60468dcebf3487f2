"""Simulates a model on a task, or on the schedule of a real study."""
