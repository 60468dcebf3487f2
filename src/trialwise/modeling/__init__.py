"""The model language: parameters, state and trial; tracing a rule; binding it to data."""
