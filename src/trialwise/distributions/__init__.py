"""Response distributions, which a rule gives to `trial.observe`. Each is one class."""
