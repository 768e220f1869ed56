"""Quantised checkpoints, as their makers publish them."""
