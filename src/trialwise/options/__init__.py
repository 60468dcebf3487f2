"""Each analysis's options. This package imports nothing heavy, because `--help` loads it."""
