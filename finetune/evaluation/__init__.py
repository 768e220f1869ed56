"""Scores models on held-out records, for `evaluate` and during training."""
