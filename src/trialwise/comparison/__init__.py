"""Model comparison: WAIC, PSIS-LOO, leave-one-participant-out and model selection."""
